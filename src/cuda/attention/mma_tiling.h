#pragma once

#include "cuda/attention/kernel.h"
#include "cuda/kernels/attention/mma/tiling.h"
#include "cuda/runtime/queue.h"

namespace warploom::cuda::mma {

/// How one kernel of a call runs.
struct Plan {
  Role role;
  RowSizes sizes;
  Tiling tiling;
  int shared_bytes;
  int concurrent_blocks;  ///< On the whole GPU.
};

/// Throws Unsupported if Settings::shared_memory_cap leaves no room for any tiling.
Plan plan_kernel(const Queue& queue, const AttentionProblem& problem, Role role);

/// Whether one kernel can compute all three gradients at a profit.
bool can_fuse_gradients(const Queue& queue, const AttentionProblem& problem);

}  // namespace warploom::cuda::mma
