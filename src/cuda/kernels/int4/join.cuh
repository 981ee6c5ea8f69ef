// Adds up the runs into which a product's inputs were split, always in the same order.

#include "cuda/kernels/int4/work.cuh"
#include "cuda/kernels/ptx/launch.cuh"

namespace warploom::int4 {

extern "C" __global__ void __launch_bounds__(kPlainThreads)
    int4_join(const __grid_constant__ Params params) {
  const u32 row_threads = ceil_div(params.linear.weight.outputs, kThreadOutputs);
  const u32 thread = blockIdx.x * kPlainThreads + threadIdx.x, row = thread / row_threads;
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (row >= params.linear.rows) return;

  const Outputs outputs(params, thread % row_threads * kThreadOutputs);
  float4 total{};
#pragma unroll 8
  for (int split = 0; split < params.splits; ++split) add_to(total, outputs.partial(split, row));
  if (params.aligned_out) {
    outputs.store<true>(row, total);
  } else {
    outputs.store<false>(row, total);
  }
}

}  // namespace warploom::int4
