// Compiled once for each instruction set.

#include "simd_probes.h"

#include "cpu/instruction_set.h"
#include "cpu/simd/codes.h"
#include "cpu/simd/pack.h"

namespace warploom::cpu {
namespace WARPLOOM_ISA {
namespace {

template <Floats (*kFunction)(Floats)>
void map(const float* x, float* y, int count) {
  for (int i = 0; i < count; i += kLanes) store(y + i, kFunction(load(x + i)));
}

void transpose_square(const float* square, float* result) {
  Square rows;
  std::memcpy(rows, square, sizeof rows);
  transpose(rows);
  std::memcpy(result, rows, sizeof rows);
}

void sum_square(const float* square, float* sums) {
  Square rows;
  std::memcpy(rows, square, sizeof rows);
  store(sums, row_sums(rows));
}

Rows matrix(DType dtype, void* data, int count, int width, int step = 1) {
  Rows rows{dtype, count, width, step, {}};
  for (int row = 0; row < count; ++row) {
    rows.starts[row] = static_cast<std::byte*>(data) + row * width * step * size_of(dtype);
  }
  return rows;
}

void widen(DType dtype, void* row, int step, float* values, int count) {
  pack_along<Float32Format>({values, 0}, matrix(dtype, row, 1, count, step));
}

void narrow(DType dtype, void* row, int step, float* values, int count) {
  unpack(matrix(dtype, row, 1, count, step), {values, 0}, 1.0F);
}

void dequantize_row(const SimdProbes::Codes& codes, float* values) {
  dequantize<Float32>({values, 0}, matrix(codes.dtype, codes.row, 1, codes.bytes, codes.step),
                      matrix(DType::kFloat16, codes.scales, 1, codes.groups));
}

template <class Format>
void multiply_as(const SimdProbes::Product& product) {
  constexpr int kSize = SimdProbes::kLargest;
  float memory[3][kSize * kSize];
  for (auto& tile : memory) {
    for (float& word : tile) word = __builtin_nanf("");
  }
  const Tile a{memory[0], kSize}, b{memory[1], kSize}, c{memory[2], kSize};
  const Rows result = matrix(DType::kFloat32, product.c, product.rows, product.columns);
  pack_along<Format>(a, matrix(product.dtype, product.a, product.rows, product.depth));
  pack_down<Format>(b, matrix(product.dtype, product.b, product.depth, product.columns));
  pack_along<Float32Format>(c, result);
  multiply<Format>(c, plain(a), b, {product.rows, product.columns, product.depth},
                   product.factors != nullptr ? rescale_and_add(product.factors) : assign());
  unpack(result, c, 1.0F);
}

void multiply_matrices(const SimdProbes::Product& product) {
  if (product.dtype == DType::kBFloat16) return multiply_as<BFloat16Format>(product);
  multiply_as<Float32Format>(product);
}

constexpr SimdProbes kProbes{.lanes = kLanes,
                             .exp2 = map<exp2<Precision::kFloat32>>,
                             .exp2_for_halves = map<exp2<Precision::kHalf>>,
                             .log = map<log>,
                             .tanh = map<tanh>,
                             .transpose = transpose_square,
                             .row_sums = sum_square,
                             .widen = widen,
                             .narrow = narrow,
                             .dequantize = dequantize_row,
                             .multiply = multiply_matrices};

}  // namespace
}  // namespace WARPLOOM_ISA

template <>
const SimdProbes& compiled_for<SimdProbes, WARPLOOM_INSTRUCTION_SET>() {
  return WARPLOOM_ISA::kProbes;
}

}  // namespace warploom::cpu
