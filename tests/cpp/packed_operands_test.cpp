#include <gtest/gtest.h>

#include <array>
#include <cstdint>
#include <vector>

#include "warploom/eight_bit.h"
#include "warploom/error.h"
#include "warploom/sparse24.h"

namespace warploom {
namespace {

template <class Values>
TensorView view(Values& values, DType dtype, std::initializer_list<std::int64_t> shape) {
  return TensorView::contiguous(values.data(), dtype, shape);
}

TEST(EightBit, QuantisesAndMultipliesWithTheDefaultContext) {
  std::array<float, 6> x{254, -2, 5, 0, 0, 0};
  std::array<std::int8_t, 6> codes{};
  std::array<float, 2> scales{}, bias{1, -1};
  const QuantizedRows rows{view(codes, DType::kInt8, {2, 3}), view(scales, DType::kFloat32, {2})};
  quantize_rows(view(x, DType::kFloat32, {2, 3}), rows);
  EXPECT_EQ(codes, (std::array<std::int8_t, 6>{127, -1, 2, 0, 0, 0}));
  EXPECT_FLOAT_EQ(scales[0], 2);

  std::array<float, 4> out{};
  const TensorView result = view(out, DType::kFloat32, {2, 2});
  EXPECT_THROW(static_cast<void>(eight_bit_linear(rows, rows, result, result)), InvalidArgument);
  EXPECT_EQ(out, (std::array<float, 4>{}));
  EXPECT_EQ(eight_bit_linear(rows, rows, view(bias, DType::kFloat32, {2}), result), Plan::kKernel);
  EXPECT_EQ(out, (std::array<float, 4>{254 * 254 + 2 * 2 + 4 * 4 + 1, -1, 1, -1}));
}

TEST(Sparse24, PrunesPacksAndUnpacks) {
  std::array<float, 5> x{1, -4, 3, 2, -5}, dense{};
  std::vector<float> values(2 * 4096L);
  std::vector<std::uint8_t> positions(2 * 1024L), mask(32 * 64L);
  Sparse24 sparse{.mask = view(mask, DType::kUInt8, {32, 64}),
                  .packed = {view(values, DType::kFloat32, {2, 1, 4096}),
                             view(positions, DType::kUInt8, {2, 1, 1024})}};
  const TensorView in = view(x, DType::kFloat32, {1, 5}),
                   out = view(dense, DType::kFloat32, {1, 5});
  sparsify24(in, Keep::kLargest, sparse);
  unpack24(sparse.packed, out);
  EXPECT_EQ(dense, (std::array<float, 5>{0, 0, 3, 2, -5}));
  apply_mask24(in, sparse.mask, {.pruned = 2, .kept = -1}, out);
  EXPECT_EQ(dense, (std::array<float, 5>{2, -8, -3, -2, 5}));

  sparse.transposed = sparse.packed;
  EXPECT_THROW(sparsify24(in, Keep::kLargestInRows, sparse), InvalidArgument);
  EXPECT_THROW(unpack24({sparse.mask, sparse.mask}, out), InvalidArgument);
}

}  // namespace
}  // namespace warploom
