// The pass before the backward's products. A block takes one granule of queries, writes their
// statistics, and clears their dQ sums.

#include "cuda/kernels/attention/schedule.cuh"
#include "cuda/kernels/ptx/launch.cuh"

namespace warploom {

using Values = Chunk<Element>;
constexpr int kChunks = kValueSize / Values::kSize;
constexpr int kLanesPerRow = kChunks <= 8 ? 4 : 8;
constexpr int kRowsAtOnce = kThreads / kLanesPerRow;

WARPLOOM_INLINE Values load_values(const HeadTensor& tensor, const Work& work, int row, int chunk) {
  const bool exists = row < work.queries.length && chunk < kChunks;
  const auto rows = rows_from<Element, kValueSize>(tensor, work.queries, work.head, row);
  const uint4 bits = exists ? __ldg(reinterpret_cast<const uint4*>(rows.data) + chunk) : uint4{};
  return __builtin_bit_cast(Values, bits);
}

/// The row sum of dO * O, in all the row's lanes.
WARPLOOM_INLINE float output_dot(const BackwardPassParams& params, const Work& work, int row) {
  float sum = 0;
#pragma unroll
  for (int first = 0; first < kChunks; first += kLanesPerRow) {
    const int chunk = first + threadIdx.x % kLanesPerRow;
    const Values out = load_values(params.out, work, row, chunk);
    const Values grad = load_values(params.out_grad, work, row, chunk);
#pragma unroll
    for (int i = 0; i < Values::kSize; ++i) sum += to_float(out.items[i]) * to_float(grad.items[i]);
  }
  return lane_sum<kLanesPerRow>(sum);
}

WARPLOOM_INLINE void write_statistics(const BackwardPassParams& params, const Work& work, int row,
                                      float dot) {
  float origin = 0, shift = infinity(), delta = 0;
  if (row < work.queries.length) {
    const i64 at = params.parts.lse_origin(work.queries, work.head) + row;
    const float lse = params.lse[at], scale = score_scale(params.parts);
    const float residual = params.lse_residual != nullptr ? params.lse_residual[at] : 0;
    if (lse != -infinity()) {
      if (fabsf(lse) * kLog2E > kLargeExponent) origin = lse / scale;
      shift = (fmaf(origin, -scale, lse) + residual) * kLog2E;
      delta = dot - (params.lse_grad != nullptr ? params.lse_grad[at] : 0);
    }
  }
  const BackwardBuffers& buffers = params.buffers;
  float* to = buffers.statistics + buffers.padded.index(work, work.head, row);
  to[kOrigin * buffers.statistic_stride] = origin;
  to[kShift * buffers.statistic_stride] = shift;
  to[kDelta * buffers.statistic_stride] = delta;
}

extern "C" __global__ void __launch_bounds__(kThreads)
    attention_backward_prepare(const __grid_constant__ BackwardPassParams params) {
  let_next_kernel_start();
  // In reverse, so that what the next kernel needs first is still in the L2 cache.
  const int ticket = ticket_count(params.schedule) - 1 - blockIdx.x;
  if (ticket < 0) return;
  const Work work = work_for<Side::kQueries, kGranuleRows>(ticket, params.schedule, params.parts);

  __shared__ float dots[kGranuleRows];
#pragma unroll
  for (int first = 0; first < kGranuleRows; first += kRowsAtOnce) {
    const int row = first + threadIdx.x / kLanesPerRow;
    const float dot = output_dot(params, work, work.first + row);
    if (row < kGranuleRows && threadIdx.x % kLanesPerRow == 0) dots[row] = dot;
  }
  if (params.buffers.query_grad_sums != nullptr) {
    auto* sums =
        reinterpret_cast<float4*>(query_grad_sums(params.buffers, work, work.head, work.first));
    for (int i = threadIdx.x; i < kGranuleRows * kHeadSize / 4; i += kThreads) sums[i] = {};
  }
  __syncthreads();
  if (threadIdx.x < kGranuleRows) {
    write_statistics(params, work, work.first + threadIdx.x, dots[threadIdx.x]);
  }
}

}  // namespace warploom
