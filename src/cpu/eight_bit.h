#pragma once

#include "core/eight_bit_types.h"
#include "warploom/context.h"

namespace warploom::cpu {

void quantize(const Context& context, eight_bit::Types types,
              const eight_bit::QuantizeProblem& problem);

void multiply(const Context& context, eight_bit::Types types,
              const eight_bit::ProductProblem& problem);

}  // namespace warploom::cpu
