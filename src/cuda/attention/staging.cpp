#include "cuda/attention/staging.h"

#include <algorithm>

#include "cuda/copy.h"

namespace warploom::cuda {
namespace {

constexpr int kHeadSizeStep = 8;

const char* reason_to_copy(const TensorView& tensor) {
  if (tensor.elements() == 0) return "it is empty";
  if (tensor.shape[3] % kHeadSizeStep != 0) return "its head size is not a multiple of 8";
  if (tensor.strides[3] != 1) return "its last axis is not contiguous";
  if (!has_aligned_rows(tensor)) return "its rows do not start on 16 bytes";
  return nullptr;
}

}  // namespace

TensorView Staging::substitute(const char* name, const TensorView& given) {
  const char* reason = reason_to_copy(given);
  if (reason == nullptr) return {};
  note_copy(queue_, name, reason);
  const auto extent = [&](int axis) { return std::max<std::int64_t>(given.shape[axis], 1); };
  return allocate_tensor(queue_, given.dtype,
                         {extent(0), extent(1), extent(2), round_up(extent(3), kHeadSizeStep)});
}

TensorView Staging::input(const char* name, const TensorView& given) {
  const TensorView staged = substitute(name, given);
  if (!staged) return given;
  copy(queue_, staged, given);
  return staged;
}

TensorView Staging::output(const char* name, const TensorView& given) {
  const TensorView staged = substitute(name, given);
  if (!staged) return given;
  deliveries_.push_back({given, staged});
  return staged;
}

void Staging::deliver() {
  for (const Delivery& delivery : deliveries_) copy(queue_, delivery.to, delivery.from);
}

}  // namespace warploom::cuda
