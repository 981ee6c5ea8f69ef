// An entry of its own, since even clusters of one block launch several times slower than blocks.

#include "cuda/kernels/rowwise/run.cuh"

namespace warploom {

extern "C" __global__ void __launch_bounds__(kThreads, kResidentBlocks)
    __cluster_dims__(kCluster, 1, 1) rowwise_in_clusters(const __grid_constant__ RowParams params) {
  run_team(params);
}

}  // namespace warploom
