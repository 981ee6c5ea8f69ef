#pragma once

#include "core/portable/base.h"

// Moves of 1 to 16 aligned bytes between global memory and registers.

namespace warploom {

/// Keeps its order among loads and stores. Cache hints slow a kernel that also writes.
template <int kBytes>
WARPLOOM_INLINE void load_global(u32* words, const void* from) {
  if constexpr (kBytes == 16) {
    asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "l"(from));
  } else if constexpr (kBytes == 8) {
    asm volatile("ld.global.v2.u32 {%0, %1}, [%2];" : "=r"(words[0]), "=r"(words[1]) : "l"(from));
  } else if constexpr (kBytes == 4) {
    asm volatile("ld.global.u32 %0, [%1];" : "=r"(words[0]) : "l"(from));
  } else if constexpr (kBytes == 2) {
    asm volatile("ld.global.u16 %0, [%1];" : "=r"(words[0]) : "l"(from));
  } else {
    asm volatile("ld.global.u8 %0, [%1];" : "=r"(words[0]) : "l"(from));
  }
}

/// 16 bytes that L2 will evict first. A kernel that only reads then leaves the cache as it was.
WARPLOOM_INLINE void load_global_once(u32* words, const void* from) {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile("ld.global.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(from), "l"(policy));
}

/// For data that the kernel never writes. The compiler may move the load, or drop it.
template <int kBytes>
WARPLOOM_INLINE void load_constant(u32* words, const void* from) {
  if constexpr (kBytes == 16) {
    const uint4 four = __ldg(static_cast<const uint4*>(from));
    words[0] = four.x, words[1] = four.y, words[2] = four.z, words[3] = four.w;
  } else if constexpr (kBytes == 8) {
    const uint2 two = __ldg(static_cast<const uint2*>(from));
    words[0] = two.x, words[1] = two.y;
  } else if constexpr (kBytes == 4) {
    words[0] = __ldg(static_cast<const u32*>(from));
  } else {
    words[0] = __ldg(static_cast<const u16*>(from));
  }
}

template <int kBytes>
WARPLOOM_INLINE void store_global(void* to, const u32* words) {
  if constexpr (kBytes == 16) {
    asm volatile("st.global.v4.u32 [%4], {%0, %1, %2, %3};" ::"r"(words[0]), "r"(words[1]),
                 "r"(words[2]), "r"(words[3]), "l"(to));
  } else if constexpr (kBytes == 8) {
    asm volatile("st.global.v2.u32 [%2], {%0, %1};" ::"r"(words[0]), "r"(words[1]), "l"(to));
  } else if constexpr (kBytes == 4) {
    asm volatile("st.global.u32 [%1], %0;" ::"r"(words[0]), "l"(to));
  } else {
    asm volatile("st.global.u16 [%1], %0;" ::"r"(words[0]), "l"(to));
  }
}

WARPLOOM_INLINE void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/// From sm_90 on. The address and the size are multiples of 16.
WARPLOOM_INLINE void prefetch_to_l2(const void* address, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
}

}  // namespace warploom
