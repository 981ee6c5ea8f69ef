#include "ops/dropout.h"

#include <cmath>

namespace warploom {

const u64* lower_dropout(const Operation& op, const Dropout& dropout, DropoutRate& rate) {
  op.require(dropout.rate >= 0 && dropout.rate <= 1, "dropout is ", dropout.rate,
             ", but needs to be from 0 to 1");
  if (dropout.rate == 0) return nullptr;
  const Argument seed(op, "dropout's seed", dropout.seed);
  seed.dtype(DType::kInt64);
  op.require(dropout.seed.elements() == 1, "dropout's seed has shape ", ShapeOf{dropout.seed},
             ", but needs one element");
  constexpr auto kSteps = static_cast<float>(DropoutRate::kSteps);
  const float threshold = std::round(dropout.rate * kSteps);
  if (threshold == 0) return nullptr;
  rate = {.threshold = static_cast<u32>(threshold),
          .keep_scale = threshold == kSteps ? 0 : kSteps / (kSteps - threshold)};
  return seed.address<const u64>();
}

}  // namespace warploom
