// Writes a piece of a long table to global memory. Unlike a copy from the host, a launch carries
// its data with it, and so can be captured in a CUDA graph.

#include "cuda/kernels/merge/params.h"

namespace warploom {

extern "C" __global__ void merge_write_table(const __grid_constant__ MergeTableParams params) {
  params.destination->entries[threadIdx.x] = params.piece.entries[threadIdx.x];
}

}  // namespace warploom
