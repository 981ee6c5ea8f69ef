// The pass after a backward that added up dQ in float32. A warp scales, rounds and stores 16 rows.

#include "cuda/kernels/attention/schedule.cuh"
#include "cuda/kernels/ptx/atomic.cuh"
#include "cuda/kernels/ptx/launch.cuh"

namespace warploom {

constexpr int kColumnsAtOnce = lesser(kHeadSize, 128);

extern "C" __global__ void __launch_bounds__(kGranuleRows / kFragmentRows * kWarpSize)
    attention_backward_finish(const __grid_constant__ BackwardPassParams params) {
  wait_for_previous_kernel();
  // In reverse: the sums that were added last are still in the L2 cache.
  const int ticket = ticket_count(params.schedule) - 1 - blockIdx.x;
  if (ticket < 0) return;
  const Work work = work_for<Side::kQueries, kGranuleRows>(ticket, params.schedule, params.parts);
  const int row = work.first + warp_index() * kFragmentRows;
  if (row >= work.queries.length) return;

#pragma unroll
  for (int column = 0; column < kHeadSize; column += kColumnsAtOnce) {
    const float* sums = query_grad_sums(params.buffers, work, work.head, row, column);
    Fragment<kColumnsAtOnce> grad{};
#pragma unroll
    for (int i = 0; i < grad.kSize && column + column_of(i) < kHeadSize; i += 4) {
      const float4 four = load_warp_sums(sums + i * kWarpSize);
      grad[i] = four.x, grad[i + 1] = four.y, grad[i + 2] = four.z, grad[i + 3] = four.w;
    }
    grad.scale(params.parts.scale);
    store(rows_from<Element, kHeadSize>(params.q_grad, work.queries, work.head, row, column), grad);
  }
}

}  // namespace warploom
