#pragma once

#include "core/rope_plan.h"
#include "ops/argument.h"
#include "warploom/rope.h"

namespace warploom {

RopePlan lower_rope(const RopeCall& call, Purpose purpose);

}  // namespace warploom
