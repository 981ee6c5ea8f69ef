#pragma once

#include "cuda/kernels/ptx/warp.cuh"

namespace warploom {

/// Tells other blocks that what this warp has written is there. The flag starts at zero.
WARPLOOM_INLINE void raise_flag(int* flag, bool condition) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %1, 0; @p st.release.gpu.global.b32 [%0], 1; }" ::"l"(flag),
      "r"(int{condition})
      : "memory");
}

WARPLOOM_INLINE void wait_for_flag(const int* flag) {
  int value;
  do {
    asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
  } while (any_lane(value == 0));
}

// Sums of 128 floats in global memory, four for each lane of a warp. From sm_90 on, one instruction
// adds a lane's four, which are then neighbours. Before that the lanes' floats are interleaved, so
// that each instruction fills whole sectors.

WARPLOOM_INLINE void add_to_warp_sums(float* sums, const float* four) {
#if __CUDA_ARCH__ >= 900
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};"
               :
               : "l"(sums + 4 * lane()), "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3]));
#else
#pragma unroll
  for (int i = 0; i < 4; ++i) atomicAdd(sums + i * kWarpSize + lane(), four[i]);
#endif
}

/// For their last use.
WARPLOOM_INLINE float4 load_warp_sums(const float* sums) {
#if __CUDA_ARCH__ >= 900
  return __ldcs(reinterpret_cast<const float4*>(sums) + lane());
#else
  const auto load = [&](int i) { return __ldcs(sums + i * kWarpSize + lane()); };
  return {load(0), load(1), load(2), load(3)};
#endif
}

}  // namespace warploom
