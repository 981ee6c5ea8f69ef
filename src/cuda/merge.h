#pragma once

#include "core/merge_problem.h"
#include "cuda/runtime/queue.h"

namespace warploom::cuda {

void merge_attention(Queue& queue, const MergeCall& call);

}  // namespace warploom::cuda
