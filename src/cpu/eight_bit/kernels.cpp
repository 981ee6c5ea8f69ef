#include "cpu/eight_bit/product.h"
#include "cpu/instruction_set.h"

namespace warploom::cpu {
namespace WARPLOOM_ISA {
namespace {

using namespace eight_bit;

WARPLOOM_INLINE Words codes_of(Floats values, bool float8) {
  constexpr float kInt8Shift = 0x1p23F;  // Leaves the nearest integer in the low bits.
  const auto shifted = as<Words>(magnitude(values) + (float8 ? kFloat8Shift : kInt8Shift));
  if (float8) return float8_code(as<Words>(values), shifted);
  return values < 0 ? -shifted : shifted;
}

template <class Element>
void quantize_row(const QuantizeProblem& problem, int row, bool float8) {
  using Bytes = u8 __attribute__((vector_size(kLanes)));
  Rows rows;
  rows.count = 1, rows.width = problem.columns, rows.step = problem.column_stride;
  rows.starts[0] = static_cast<std::byte*>(const_cast<void*>(problem.x)) +
                   row * problem.row_stride * sizeof(typename Element::Stored);
  const RowAccess<Element> x(rows);

  // Magnitudes are compared as integers, among which NaN is the greatest.
  Ints of_lanes{};
  for (int column = 0; column < problem.columns; column += kLanes) {
    const auto bits = as<Ints>(magnitude(x.read(0, column)));
    of_lanes = bits > of_lanes ? bits : of_lanes;
  }
  int largest = 0;
  for (int lane = 0; lane < kLanes; ++lane) largest = greater(largest, of_lanes[lane]);
  const RowScale scale(as<float>(largest), float8);
  problem.scales[row] = scale.scale;

  u8* to_row = problem.codes + i64{row} * problem.columns;
  for (int column = 0; column < problem.columns; column += kLanes) {
    const Bytes codes = scale.inverse == 0
                            ? Bytes{}
                            : to<Bytes>(codes_of(x.read(0, column) * scale.inverse, float8));
    if (column + kLanes <= problem.columns) [[likely]] {
      store(to_row + column, codes);
    } else {
      std::memcpy(to_row + column, &codes, problem.columns - column);
    }
  }
}

void quantize(const QuantizeProblem& problem, DType floats, bool float8, Interval rows) {
  visit_element(floats, [&]<class Element>(Element) {
    for (int row = rows.begin; row < rows.end; ++row) quantize_row<Element>(problem, row, float8);
  });
}

EightBitProduct best_int8_product() {
#if WARPLOOM_VECTOR_BYTES == 64
  if (__builtin_cpu_supports("avx512vnni")) return EightBitTiles<VnniInt8>::product();
#endif
  return EightBitTiles<WidenedInt8>::product();
}

/// Not inlined, so that its wide instructions stay in this namespace.
[[gnu::noinline]] const EightBitKernels& best_kernels() {
  static const EightBitKernels kKernels{quantize, best_int8_product(),
                                        EightBitTiles<WidenedFloat8>::product()};
  return kKernels;
}

}  // namespace
}  // namespace WARPLOOM_ISA

template <>
const EightBitKernels& compiled_for<EightBitKernels, WARPLOOM_INSTRUCTION_SET>() {
  return WARPLOOM_ISA::best_kernels();
}

}  // namespace warploom::cpu
