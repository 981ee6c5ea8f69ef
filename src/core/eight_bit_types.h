#pragma once

#include "core/portable/eight_bit.h"
#include "warploom/tensor.h"

namespace warploom::eight_bit {

struct Types {
  DType floats, codes;

  bool is_float8() const { return codes == DType::kFloat8E4M3; }
};

}  // namespace warploom::eight_bit
