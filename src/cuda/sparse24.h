#pragma once

#include "core/portable/sparse24/problem.h"
#include "cuda/runtime/queue.h"

namespace warploom::cuda {

void run_pass(Queue& queue, sparse24::Pass pass, DType dtype, const sparse24::Problem& problem);

}  // namespace warploom::cuda
