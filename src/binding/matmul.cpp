// Each function takes first a tensor that names the device, and returns whether our kernel ran.

#include "warploom/matmul.h"

#include <cstddef>
#include <vector>

#include "binding/ffi.h"

namespace warploom::binding {
namespace {

Projection read_projection(Arguments& from, const char* op) {
  return {.weight = from.tensor(op, "weight"), .bias = from.tensor(op, "bias")};
}

GateInputs read_gate(Arguments& from) {
  return {.gate = from.tensor("swiglu", "gate"), .up = from.tensor("swiglu", "up")};
}

/// Its rows and columns, then each tile.
TileGrid read_grid(Arguments& from, std::vector<TensorView>& tiles) {
  const auto rows = from.value<std::size_t>();
  const int columns = from.value<int>();
  tiles.resize(rows * columns);
  for (TensorView& tile : tiles) tile = from.tensor("tiled_matmul", "a tile");
  return {tiles, columns};
}

}  // namespace

WARPLOOM_BIND(linear) {
  const TensorView x = arguments.tensor("linear", "x");
  const Projection projection = read_projection(arguments, "linear");
  const auto activation = static_cast<Activation>(arguments.value<int>());
  const LinearResult result{.out = arguments.tensor("linear", "out"),
                            .projected = arguments.tensor("linear", "projected")};
  return linear(x, projection, activation, result, arguments.context(x.device)) == Plan::kKernel;
}

WARPLOOM_BIND(swiglu_hidden) {
  const TensorView x = arguments.tensor("swiglu", "x");
  const Projection gate = read_projection(arguments, "swiglu");
  const Projection up = read_projection(arguments, "swiglu");
  const SwigluResult result{.hidden = arguments.tensor("swiglu", "hidden"),
                            .inputs = read_gate(arguments)};
  return swiglu_hidden(x, gate, up, result, arguments.context(x.device)) == Plan::kKernel;
}

WARPLOOM_BIND(swiglu_hidden_backward) {
  const TensorView gradient = arguments.tensor("swiglu", "the output's gradient");
  const TensorView weight = arguments.tensor("swiglu", "w3");
  const GateInputs inputs = read_gate(arguments);
  const SwigluGradients gradients{.inputs = read_gate(arguments),
                                  .hidden = arguments.tensor("swiglu", "hidden")};
  const Context context = arguments.context(gradient.device);
  return swiglu_hidden_backward(gradient, weight, inputs, gradients, context) == Plan::kKernel;
}

WARPLOOM_BIND(tiled_matmul) {
  const Device device = arguments.tensor("tiled_matmul", "a tile").device;
  std::vector<TensorView> a_tiles, b_tiles, out_tiles;
  const TileGrid a = read_grid(arguments, a_tiles);
  const TileGrid b = read_grid(arguments, b_tiles);
  const TileGrid out = read_grid(arguments, out_tiles);
  return tiled_matmul(a, b, out, arguments.context(device)) == Plan::kKernel;
}

WARPLOOM_BIND(newton_schulz) {
  const TensorView x = arguments.tensor("newton_schulz", "x");
  const TensorView out = arguments.tensor("newton_schulz", "out");
  std::vector<NewtonSchulzStep> steps(arguments.value<std::size_t>());
  for (NewtonSchulzStep& step : steps) {
    step = {arguments.value<float>(), arguments.value<float>(), arguments.value<float>()};
  }
  return newton_schulz(x, steps, out, arguments.context(x.device)) == Plan::kKernel;
}

}  // namespace warploom::binding
