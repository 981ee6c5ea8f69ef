#pragma once

#include "core/portable/sparse24/problem.h"
#include "warploom/context.h"
#include "warploom/tensor.h"

namespace warploom::cpu {

void run_pass(const Context& context, sparse24::Pass pass, DType dtype,
              const sparse24::Problem& problem);

}  // namespace warploom::cpu
