#pragma once

#include "warploom/tensor.h"

namespace warploom {

struct Dropout {
  float rate = 0;     ///< Applied in steps of 1 / 65536.
  TensorView seed{};  ///< One int64 on the op's device. Needed when the rate is above 0.
};

}  // namespace warploom
