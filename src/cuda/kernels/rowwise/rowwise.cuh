#include "cuda/kernels/rowwise/run.cuh"

namespace warploom {

extern "C" __global__ void __launch_bounds__(kThreads, kResidentBlocks)
    rowwise(const __grid_constant__ RowParams params) {
  run_team(params);
}

}  // namespace warploom
