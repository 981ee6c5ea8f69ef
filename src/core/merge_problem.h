#pragma once

#include <vector>

#include "core/portable/merge.h"

namespace warploom {

/// A checked merge, lowered for the back ends.
struct MergeCall {
  MergeProblem problem{};
  std::vector<MergePart> table{};
  bool backward = false;
};

}  // namespace warploom
