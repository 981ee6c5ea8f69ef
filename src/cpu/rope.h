#pragma once

#include "core/rope_plan.h"
#include "warploom/context.h"

namespace warploom::cpu {

void apply_rope(const RopePlan& plan, const Context& context);

}  // namespace warploom::cpu
