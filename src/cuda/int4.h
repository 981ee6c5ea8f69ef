#pragma once

#include "core/portable/int4.h"
#include "cuda/runtime/queue.h"
#include "warploom/matmul.h"

namespace warploom::cuda {

void convert_int4(Queue& queue, const int4::Conversion& call);
Plan int4_linear(Queue& queue, const int4::Linear& call);

}  // namespace warploom::cuda
