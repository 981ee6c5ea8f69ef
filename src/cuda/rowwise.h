#pragma once

#include "core/portable/rowwise/problem.h"
#include "cuda/runtime/queue.h"

namespace warploom::cuda {

void run_rows(Queue& queue, const RowProblem& problem);

}  // namespace warploom::cuda
