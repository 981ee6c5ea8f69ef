#pragma once

#include <vector>

#include "core/portable/rope.h"
#include "warploom/tensor.h"

namespace warploom {

/// A checked call, lowered for the back ends.
struct RopePlan {
  RopeProblem problem;
  DType dtype;
  std::vector<Phase> steps;  ///< How far each pair turns from one position to the next.
};

}  // namespace warploom
