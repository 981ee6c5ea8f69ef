#pragma once

#include "core/rope_plan.h"
#include "cuda/runtime/queue.h"

namespace warploom::cuda {

void apply_rope(Queue& queue, const RopePlan& plan);

}  // namespace warploom::cuda
