#pragma once

#include "core/merge_problem.h"
#include "warploom/context.h"

namespace warploom::cpu {

void merge_attention(const MergeCall& call, const Context& context);

}  // namespace warploom::cpu
