#include "warploom/eight_bit.h"

#include "binding/ffi.h"

namespace warploom::binding {
namespace {

QuantizedRows read_rows(Arguments& from, const char* op) {
  return {.codes = from.tensor(op, "codes"), .scales = from.tensor(op, "scales")};
}

}  // namespace

WARPLOOM_BIND(quantize_rows) {
  const TensorView x = arguments.tensor("quantize_rows", "x");
  const QuantizedRows out = read_rows(arguments, "quantize_rows");
  quantize_rows(x, out, arguments.context(x.device));
  return nullptr;
}

/// Returns whether our kernel ran.
WARPLOOM_BIND(eight_bit_linear) {
  const TensorView out = arguments.tensor("eight_bit_linear", "out");
  const QuantizedRows x = read_rows(arguments, "eight_bit_linear");
  const QuantizedRows weight = read_rows(arguments, "eight_bit_linear");
  const TensorView bias = arguments.tensor("eight_bit_linear", "bias");
  return eight_bit_linear(x, weight, bias, out, arguments.context(out.device)) == Plan::kKernel;
}

}  // namespace warploom::binding
