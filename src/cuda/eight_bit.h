#pragma once

#include "core/eight_bit_types.h"
#include "cuda/runtime/queue.h"
#include "warploom/matmul.h"

namespace warploom::cuda {

void quantize(Queue& queue, eight_bit::Types types, const eight_bit::QuantizeProblem& problem);

Plan multiply(Queue& queue, eight_bit::Types types, const eight_bit::ProductProblem& problem);

}  // namespace warploom::cuda
