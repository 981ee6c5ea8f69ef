#pragma once

#include "core/portable/int4.h"
#include "warploom/context.h"

namespace warploom::cpu {

void convert_int4(const int4::Conversion& call, const Context& context);
void int4_linear(const int4::Linear& call, const Context& context);

}  // namespace warploom::cpu
