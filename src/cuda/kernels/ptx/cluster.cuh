#pragma once

#include "cuda/kernels/ptx/barrier.cuh"

// The blocks of a cluster run at the same time, and can reach each other's shared memory.

namespace warploom {

WARPLOOM_INLINE int rank_in_cluster() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

/// Orders nothing but what publish_barriers() has published.
WARPLOOM_INLINE void meet_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

/// The two halves of meet_cluster().
WARPLOOM_INLINE void arrive_in_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}
WARPLOOM_INLINE void wait_for_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

/// Writes the same shared variable of block `rank`, and counts 4 bytes at its barrier.
WARPLOOM_INLINE void send_to_block(int rank, float& variable, float value, Barrier& barrier) {
  asm volatile(
      "{ .reg .b32 to, signal; mapa.shared::cluster.u32 to, %0, %3;"
      " mapa.shared::cluster.u32 signal, %2, %3;"
      " st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [to], %1, [signal]; }" ::"r"(
          shared_address(&variable)),
      "f"(value), "r"(barrier.address()), "r"(rank)
      : "memory");
}

/// Arrives at the same barrier of block `rank`, which must not have exited.
WARPLOOM_INLINE void arrive_in_block(int rank, Barrier& barrier, bool condition) {
  asm volatile(
      "{ .reg .pred p; .reg .b32 remote; setp.ne.b32 p, %2, 0;"
      " mapa.shared::cluster.u32 remote, %0, %1;"
      " @p mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(barrier.address()),
      "r"(rank), "r"(int{condition})
      : "memory");
}

}  // namespace warploom
