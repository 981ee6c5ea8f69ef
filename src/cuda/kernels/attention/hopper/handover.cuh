#pragma once

// How two blocks share a walk that the schedule has cut. One leaves its sums in global memory, in
// the order of its registers, and the same warp of the next block adds them to its own.

#include "cuda/kernels/attention/hopper/output.cuh"
#include "cuda/kernels/ptx/atomic.cuh"

namespace warploom {

class Handover {
 public:
  WARPLOOM_INLINE Handover(const CutWaves& waves, int cut, int warp)
      : ready_(waves.ready + cut * kConsumerWarps + warp),
        values_(reinterpret_cast<float4*>(waves.sums) +
                (cut * kConsumerWarps + warp) * kFours * kWarpSize + lane()) {}

  WARPLOOM_INLINE void give(const Fragment<kValueColumns>& sums, const ForwardSoftmax& softmax) {
    const SoftmaxRow &near = softmax.row(0), &far = softmax.row(1);
    four(kValues) = {near.maximum, near.sum, far.maximum, far.sum};
#pragma unroll
    for (int i = 0; i < kValues; i += 4) four(i) = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
    __syncwarp();
    raise_flag(ready_, lane() == 0);
  }

  WARPLOOM_INLINE void take(Fragment<kValueColumns>& sums, ForwardSoftmax& softmax,
                            const AttentionParts& parts) {
    wait_for_flag(ready_);
    const float4 rows = __ldcg(&four(kValues));
    const float2 factors[] = {softmax.join(0, {rows.x, rows.y}, parts),
                              softmax.join(1, {rows.z, rows.w}, parts)};
#pragma unroll
    for (int first = 0; first < kValues; first += 4) {
      const auto [a, b, c, d] = __ldcg(&four(first));
      const float given[] = {a, b, c, d};
#pragma unroll
      for (int i = first; i < first + 4; ++i) {
        sums[i] = fmaf(sums[i], factors[half_of(i)].x, given[i % 4] * factors[half_of(i)].y);
      }
    }
  }

 private:
  static constexpr int kValues = Fragment<kValueColumns>::kSize, kFours = kValues / 4 + 1;

  WARPLOOM_INLINE float4& four(int i) { return values_[i / 4 * kWarpSize]; }

  int* ready_;
  float4* values_;
};

}  // namespace warploom
