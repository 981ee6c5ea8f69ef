#include "warploom/sparse24.h"

#include "binding/ffi.h"

namespace warploom::binding {
namespace {

Packed24 read_packed(Arguments& from, const char* op) {
  return {.values = from.tensor(op, "values"), .positions = from.tensor(op, "positions")};
}

Sparse24 read_sparse(Arguments& from, const char* op) {
  return {.mask = from.tensor(op, "mask"),
          .packed = read_packed(from, op),
          .transposed = read_packed(from, op)};
}

}  // namespace

WARPLOOM_BIND(sparsify24) {
  const TensorView x = arguments.tensor("sparsify24", "x");
  const auto keep = static_cast<Keep>(arguments.value<int>());
  const Sparse24 out = read_sparse(arguments, "sparsify24");
  sparsify24(x, keep, out, arguments.context(x.device));
  return nullptr;
}

WARPLOOM_BIND(sparsify24_like) {
  const TensorView x = arguments.tensor("sparsify24_like", "x");
  const Sparse24 out = read_sparse(arguments, "sparsify24_like");
  sparsify24_like(x, out, arguments.context(x.device));
  return nullptr;
}

WARPLOOM_BIND(apply_mask24) {
  const TensorView x = arguments.tensor("apply_mask24", "x");
  const TensorView mask = arguments.tensor("apply_mask24", "mask");
  const MaskFactors factors{.pruned = arguments.value<float>(), .kept = arguments.value<float>()};
  const TensorView out = arguments.tensor("apply_mask24", "out");
  apply_mask24(x, mask, factors, out, arguments.context(x.device));
  return nullptr;
}

WARPLOOM_BIND(unpack24) {
  const Packed24 packed = read_packed(arguments, "unpack24");
  const TensorView out = arguments.tensor("unpack24", "out");
  unpack24(packed, out, arguments.context(out.device));
  return nullptr;
}

/// Returns whether our kernel ran.
WARPLOOM_BIND(sparse24_matmul) {
  const Packed24 a = read_packed(arguments, "sparse24_matmul");
  const TensorView b = arguments.tensor("sparse24_matmul", "b");
  const TensorView bias = arguments.tensor("sparse24_matmul", "bias");
  const TensorView out = arguments.tensor("sparse24_matmul", "out");
  return sparse24_matmul(a, b, bias, out, arguments.context(b.device)) == Plan::kKernel;
}

}  // namespace warploom::binding
