#pragma once

#include "core/portable/rowwise/problem.h"
#include "cuda/kernels/ptx/cluster.cuh"

namespace warploom {

/// The threads that share a row: part of a warp, a block, or a cluster of kBlocks blocks.
template <int kSize, int kBlocks>
class Team {
 public:
  static WARPLOOM_INLINE int member() {
    if constexpr (kBlocks > 1) return blockIdx.x % kBlocks * kInBlock + threadIdx.x;
    return threadIdx.x % kSize;
  }

  /// Every member gets the same bits, if `combine` is commutative.
  template <int kCount, class Combine>
  WARPLOOM_INLINE void reduce(Totals<kCount>& totals, const Combine& combine) {
    static_assert(kCount <= kMostValues);
#pragma unroll
    for (float& value : totals.values) value = across<lesser(kSize, kWarpSize)>(value, combine);
    if constexpr (kInBlock > kWarpSize) {
      Exchange& exchange = next_exchange();
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (lane() == 0) exchange.of_warps[i][threadIdx.x / kWarpSize] = totals[i];
      }
      __syncthreads();
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        totals.values[i] = across<kWarps>(exchange.of_warps[i][lane() % kWarps], combine);
      }
      if constexpr (kBlocks > 1) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          if (threadIdx.x == 0) exchange.of_block[i] = totals[i];
        }
        synchronise_cluster();
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          const float theirs = load_from_block(lane() % kBlocks, exchange.of_block[i]);
          totals.values[i] = across<kBlocks>(theirs, combine);
        }
      }
    }
  }

  /// A block's shared memory must outlast its neighbours' reads.
  static WARPLOOM_INLINE void part() {
    if constexpr (kBlocks > 1) meet_cluster();
  }

 private:
  static constexpr int kInBlock = kSize / kBlocks, kWarps = ceil_div(kInBlock, kWarpSize);
  static constexpr int kMostValues = 4;

  struct Exchange {
    float of_warps[kMostValues][kWarps], of_block[kMostValues];
  };

  /// Two take turns, so that one barrier a reduction is enough.
  WARPLOOM_INLINE Exchange& next_exchange() {
    __shared__ Exchange exchanges[2];
    return exchanges[turn_ ^= 1];
  }

  /// The teams of a warp go their own ways, so each shuffles under a mask of its own.
  template <int kRun, class Combine>
  static WARPLOOM_INLINE float across(float value, const Combine& combine) {
    u32 members = kAllLanes;
    if constexpr (kSize < kWarpSize) members = ((1u << kSize) - 1) << (lane() - member());
#pragma unroll
    for (int step = 1; step < kRun; step *= 2) {
      value = combine(value, __shfl_xor_sync(members, value, step));
    }
    return value;
  }

  int turn_ = 0;
};

}  // namespace warploom
