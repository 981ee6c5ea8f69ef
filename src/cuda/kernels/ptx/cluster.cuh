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

/// Also orders every access to memory before it.
WARPLOOM_INLINE void synchronise_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

/// Reads the same shared variable of block `rank`, which must not have exited.
WARPLOOM_INLINE float load_from_block(int rank, const float& variable) {
  float value;
  asm volatile(
      "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %1, %2;"
      " ld.shared::cluster.f32 %0, [remote]; }"
      : "=f"(value)
      : "r"(shared_address(&variable)), "r"(rank)
      : "memory");
  return value;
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
