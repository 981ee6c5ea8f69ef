#include "warploom/tensor.h"

#include <algorithm>

#include "core/check.h"

namespace warploom {

TensorView TensorView::contiguous(void* data, DType dtype,
                                  std::initializer_list<std::int64_t> shape, Device device) {
  require(shape.size() <= kMaxRank, "TensorView: shape has ", shape.size(),
          " axes, but may have at most ", kMaxRank);
  TensorView view{
      .data = data, .dtype = dtype, .device = device, .rank = static_cast<int>(shape.size())};
  std::copy(shape.begin(), shape.end(), view.shape.begin());
  std::int64_t stride = 1;
  for (int axis = view.rank - 1; axis >= 0; --axis) {
    view.strides[axis] = stride;
    stride *= std::max<std::int64_t>(view.shape[axis], 1);
  }
  return view;
}

std::int64_t TensorView::elements() const {
  std::int64_t count = rank == kAbsent ? 0 : 1;
  for (int axis = 0; axis < rank; ++axis) count *= shape[axis];
  return count;
}

}  // namespace warploom
