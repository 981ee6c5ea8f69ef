#pragma once

// Moves between global memory, shared memory and registers, by one thread.

#include "core/portable/base.h"

namespace warploom {

/// Starts a copy of 16 bytes to shared memory. If they do not exist, it writes zeros and reads
/// nothing. kThroughL1 is for copies that use half of each 32-byte sector at a time.
template <bool kThroughL1 = false>
WARPLOOM_INLINE void start_copy(u32 to, const void* from, bool exists = true) {
#define WARPLOOM_COPY(level)                                                     \
  asm volatile("{ .reg .pred absent; setp.eq.u32 absent, %2, 0; cp.async." level \
               ".shared.global.L2::128B [%0], [%1], 16, absent; }"               \
               :                                                                 \
               : "r"(to), "l"(from), "r"(u32{exists}))
  if constexpr (kThroughL1) {
    WARPLOOM_COPY("ca");
  } else {
    WARPLOOM_COPY("cg");
  }
#undef WARPLOOM_COPY
}

/// As start_copy, for 4 bytes.
WARPLOOM_INLINE void start_word_copy(u32 to, const void* from, bool exists) {
  asm volatile(
      "{ .reg .pred absent; setp.eq.u32 absent, %2, 0;"
      " cp.async.ca.shared.global.L2::128B [%0], [%1], 4, absent; }"
      :
      : "r"(to), "l"(from), "r"(u32{exists}));
}

/// Makes one batch of the copies that this thread has started since the last.
WARPLOOM_INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits for all of this thread's batches but the latest kPending.
template <int kPending>
WARPLOOM_INLINE void wait_for_batches() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

/// Waits for this thread's copies. Other threads see them after a barrier.
WARPLOOM_INLINE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

WARPLOOM_INLINE void load_shared_floats(float* four, u32 address) {
  asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(four[0]), "=f"(four[1]), "=f"(four[2]), "=f"(four[3])
               : "r"(address));
}

WARPLOOM_INLINE void load_shared_words(u32* four, u32 address) {
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(four[0]), "=r"(four[1]), "=r"(four[2]), "=r"(four[3])
               : "r"(address));
}

WARPLOOM_INLINE void store_shared_word(u32 address, u32 word) {
  asm volatile("st.shared.b32 [%0], %1;" : : "r"(address), "r"(word));
}

WARPLOOM_INLINE void store_shared_words(u32 address, const u32 (&words)[4]) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};"
               :
               : "r"(address), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
}

}  // namespace warploom
