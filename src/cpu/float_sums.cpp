#include "cpu/float_sums.h"

#include "cpu/simd/rows.h"

namespace warploom::cpu {
namespace {

using baseline::Floats;

/// Writes `values(index)` all over a tensor, where `index` counts elements in row-major order.
template <class Values>
void generate(const TensorView& tensor, const Values& values) {
  if (!tensor || tensor.elements() == 0) return;
  const auto &shape = tensor.shape, &strides = tensor.strides;
  const int width = static_cast<int>(shape[3]);
  baseline::Rows row{tensor.dtype, 1, width, strides[3], {}};
  baseline::visit_rows(row, [&](const auto target) {
    for (i64 line = 0; line < shape[0] * shape[1] * shape[2]; ++line) {
      const i64 offset = line / shape[2] / shape[1] * strides[0] +
                         line / shape[2] % shape[1] * strides[1] + line % shape[2] * strides[2];
      row.starts[0] = tensor.as<std::byte>() + offset * size_of(tensor.dtype);
      for (int column = 0; column < width; column += baseline::kLanes) {
        target.write(0, column, values(line * width + column));
      }
    }
  });
}

}  // namespace

void fill_with_zeros(const TensorView& tensor) {
  generate(tensor, [](i64) { return Floats{}; });
}

FloatSums::FloatSums(const TensorView& target, Arena& arena) : target_(target), sums_(target) {
  if (!target || target.dtype == DType::kFloat32) return;
  const auto& shape = target.shape;
  // The last vector to be read may reach past the last sum.
  sums_ = TensorView::contiguous(arena.take<float>(target.elements() + baseline::kLanes),
                                 DType::kFloat32, {shape[0], shape[1], shape[2], shape[3]});
}

void FloatSums::clear() const { fill_with_zeros(sums_); }

void FloatSums::round_into_target() const {
  if (target_.dtype == DType::kFloat32) return;
  generate(target_, [sums = sums_.as<float>()](i64 index) { return baseline::load(sums + index); });
}

}  // namespace warploom::cpu
