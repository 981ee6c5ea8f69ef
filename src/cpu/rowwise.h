#pragma once

#include "core/portable/rowwise/problem.h"
#include "warploom/context.h"

namespace warploom::cpu {

void run_rows(RowProblem problem, const Context& context);

}  // namespace warploom::cpu
