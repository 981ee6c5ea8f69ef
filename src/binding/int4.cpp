#include "warploom/int4.h"

#include <cstdint>
#include <functional>
#include <numeric>

#include "binding/ffi.h"

namespace warploom::binding {
namespace {

/// A matrix as it is, or a contiguous tensor with its leading axes as one. In Python, reshaping x
/// and the result would take longer than a small product.
TensorView as_rows(const TensorView& tensor) {
  if (tensor.rank < 1 || tensor.rank == 2) return tensor;
  const int last = tensor.rank - 1;
  const std::int64_t rows = std::reduce(tensor.shape.begin(), tensor.shape.begin() + last,
                                        std::int64_t{1}, std::multiplies{});
  return TensorView::contiguous(tensor.data, tensor.dtype, {rows, tensor.shape[last]},
                                tensor.device);
}

}  // namespace

WARPLOOM_BIND(quantize_int4) {
  const TensorView weight = arguments.tensor("quantize_int4", "weight");
  const TensorView packed = arguments.tensor("quantize_int4", "the packed weight");
  quantize_int4(weight, packed, arguments.context(weight.device));
  return {};
}

WARPLOOM_BIND(dequantize_int4) {
  const TensorView weight = arguments.tensor("dequantize_int4", "weight");
  const TensorView packed = arguments.tensor("dequantize_int4", "the packed weight");
  dequantize_int4(packed, weight, arguments.context(weight.device));
  return {};
}

/// Returns whether our kernel ran.
WARPLOOM_BIND(int4_linear) {
  const TensorView x = as_rows(arguments.tensor("int4_linear", "x"));
  const Projection projection{.weight = arguments.tensor("int4_linear", "the packed weight"),
                              .bias = arguments.tensor("int4_linear", "bias")};
  const TensorView out = as_rows(arguments.tensor("int4_linear", "out"));
  return int4_linear(x, projection, out, arguments.context(x.device)) == Plan::kKernel;
}

}  // namespace warploom::binding
