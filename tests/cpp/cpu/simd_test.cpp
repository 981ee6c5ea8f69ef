#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <limits>
#include <numeric>
#include <random>

#include "cpu/instruction_set.h"
#include "simd_probes.h"

namespace warploom::cpu {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

class Simd : public testing::TestWithParam<InstructionSet> {
 protected:
  const SimdProbes& probes = compiled_for<SimdProbes>(GetParam());
};

INSTANTIATE_TEST_SUITE_P(Host, Simd, testing::ValuesIn(host_instruction_sets()),
                         [](const auto& info) { return name_of(info.param); });

float apply(SimdProbes::Function function, float x) {
  std::vector<float> lanes(SimdProbes::kStep, x);
  function(lanes.data(), lanes.data(), SimdProbes::kStep);
  return lanes.back();
}

double worst_relative_error(SimdProbes::Function function, double (*truth)(double), double low,
                            double high) {
  constexpr int kCount = 1 << 16;
  std::vector<float> x(kCount), y(kCount);
  for (int i = 0; i < kCount; ++i) x[i] = low + (high - low) * (i + 0.37) / kCount;
  function(x.data(), y.data(), kCount);
  double worst = 0;
  for (int i = 0; i < kCount; ++i) {
    const double error = std::abs(y[i] / truth(x[i]) - 1);
    if (std::isnan(error)) return error;
    worst = std::max(worst, error);
  }
  return worst;
}

TEST_P(Simd, Exp2KeepsItsPrecision) {
  for (const double reach : {1e-6, 1.0, 125.0}) {
    EXPECT_LT(worst_relative_error(probes.exp2, std::exp2, -reach, reach), 2.5e-7);
    EXPECT_LT(worst_relative_error(probes.exp2_for_halves, std::exp2, -reach, reach), 3.1e-6);
  }
}

TEST_P(Simd, Exp2AtTheEdges) {
  for (const SimdProbes::Function exp2 : {probes.exp2, probes.exp2_for_halves}) {
    EXPECT_EQ(apply(exp2, 0), 1);
    for (const float x : {-kInfinity, -3e38F, -1e10F, -200.5F}) EXPECT_EQ(apply(exp2, x), 0) << x;
    for (const float x : {kInfinity, 1e10F, 128.0F}) EXPECT_EQ(apply(exp2, x), kInfinity) << x;
    EXPECT_TRUE(std::isnan(apply(exp2, kNan)));
  }
}

TEST_P(Simd, Log) {
  for (const double high : {1e-30, 2.0, 1e3, 1e30}) {
    EXPECT_LT(worst_relative_error(probes.log, std::log, 0, high), 3e-7);
  }
  EXPECT_EQ(apply(probes.log, 1), 0);
  EXPECT_EQ(apply(probes.log, kInfinity), kInfinity);
  EXPECT_TRUE(std::isnan(apply(probes.log, kNan)));
}

TEST_P(Simd, Tanh) {
  for (const double reach : {1e-10, 1.0, 12.0, 1e30}) {
    EXPECT_LT(worst_relative_error(probes.tanh, std::tanh, -reach, reach), 3e-7);
  }
  EXPECT_EQ(apply(probes.tanh, -kInfinity), -1);
  EXPECT_TRUE(std::isnan(apply(probes.tanh, kNan)));
}

TEST_P(Simd, TransposesAndSumsASquare) {
  const int lanes = probes.lanes;
  std::vector<float> square(lanes * lanes), transposed(lanes * lanes), sums(lanes);
  std::iota(square.begin(), square.end(), 1.0F);
  probes.transpose(square.data(), transposed.data());
  probes.row_sums(square.data(), sums.data());
  for (int row = 0; row < lanes; ++row) {
    const auto first = square.begin() + row * lanes;
    EXPECT_EQ(sums[row], std::accumulate(first, first + lanes, 0.0F));
    for (int i = 0; i < lanes; ++i) EXPECT_EQ(transposed[i * lanes + row], first[i]);
  }
}

/// A 16-bit format, decoded by its definition.
struct HalfFormat {
  DType dtype;
  int fraction_bits, bias;

  int infinity() const { return (2 * bias + 1) << fraction_bits; }
  /// Of a positive pattern. Infinity's gives the power of two after the largest finite value.
  double value(int bits) const {
    const int exponent = bits >> fraction_bits, one = 1 << fraction_bits;
    return std::ldexp(bits % one + (exponent > 0 ? one : 0),
                      std::max(exponent, 1) - bias - fraction_bits);
  }
};
constexpr HalfFormat kHalves[] = {{DType::kFloat16, 10, 15}, {DType::kBFloat16, 7, 127}};
constexpr int kSign = 0x8000;

TEST_P(Simd, WidensEveryHalf) {
  std::vector<std::uint16_t> patterns(2 * kSign);
  std::iota(patterns.begin(), patterns.end(), 0);
  std::vector<float> values(patterns.size());
  for (const HalfFormat format : kHalves) {
    probes.widen(format.dtype, patterns.data(), 1, values.data(), 2 * kSign);
    for (int bits = 0; bits < kSign; ++bits) {
      if (bits > format.infinity()) {
        ASSERT_TRUE(std::isnan(values[bits]) && std::isnan(values[bits + kSign])) << bits;
        continue;
      }
      ASSERT_EQ(values[bits], bits == format.infinity() ? kInfinity : format.value(bits)) << bits;
      ASSERT_EQ(values[bits + kSign], -values[bits]) << bits;
    }
  }
}

TEST_P(Simd, NarrowsToTheNearestEven) {
  for (const HalfFormat format : kHalves) {
    // The instruction that makes bfloat16 flushes subnormals.
    const int first = format.dtype == DType::kBFloat16 ? 1 << format.fraction_bits : 0;
    for (int bits = first; bits < format.infinity(); ++bits) {
      const auto middle = static_cast<float>((format.value(bits) + format.value(bits + 1)) / 2);
      float values[SimdProbes::kStep] = {std::nextafter(middle, 0.0F),      middle,
                                         std::nextafter(middle, kInfinity), -middle,
                                         std::bit_cast<float>(0x7fffffff),  -kInfinity};
      std::uint16_t narrow[SimdProbes::kStep];
      probes.narrow(format.dtype, narrow, 1, values, SimdProbes::kStep);
      const int even = bits + bits % 2;
      ASSERT_EQ(std::vector<int>(narrow, narrow + 4),
                (std::vector<int>{bits, even, bits + 1, even + kSign}));
      ASSERT_GT(narrow[4] % kSign, format.infinity());
      ASSERT_EQ(narrow[5], format.infinity() + kSign);
    }
  }
}

TEST_P(Simd, RowsOfAnyLengthTouchNothingElse) {
  constexpr int kRoom = 3 * SimdProbes::kStep;
  constexpr std::uint16_t kGuard = 0xffff;
  for (const HalfFormat format : kHalves) {
    for (const int step : {1, 3}) {
      for (int count = 1; count <= kRoom; ++count) {
        std::vector<float> values(kRoom), back(kRoom);
        std::iota(values.begin(), values.end(), 1.0F);
        std::vector<std::uint16_t> row(kRoom * step, kGuard);
        probes.narrow(format.dtype, row.data(), step, values.data(), count);
        probes.widen(format.dtype, row.data(), step, back.data(), count);
        std::fill(values.begin() + count, values.end(), 0.0F);
        ASSERT_EQ(back, values);
        ASSERT_EQ(std::count(row.begin(), row.end(), kGuard), kRoom * step - count);
      }
    }
  }
}

/// The elements in one byte of a quantised row.
std::vector<double> decode(DType dtype, int byte) {
  if (dtype == DType::kInt8) return {byte < 128 ? byte + 0.0 : byte - 256.0};
  if (dtype == DType::kUInt8) return {byte % 16 + 0.0, (byte >> 4) + 0.0};
  const double size = byte % 128 == 127 ? kNan : HalfFormat{dtype, 3, 7}.value(byte % 128);
  return {byte < 128 ? size : -size};
}

TEST_P(Simd, DequantizesEveryCodeInGroupsOfAnySize) {
  constexpr int kBytes = 300;
  constexpr HalfFormat kFloat16 = kHalves[0];
  std::vector<std::uint16_t> scales(2 * kBytes);
  std::iota(scales.begin(), scales.end(), 0x3b00);
  for (const DType dtype : {DType::kInt8, DType::kUInt8, DType::kFloat8E4M3}) {
    for (const auto& [groups, step] : {std::pair{1, 1}, {3, 1}, {60, 1}, {kBytes, 1}, {2, 3}}) {
      std::vector<std::uint8_t> row(kBytes * step);
      std::iota(row.begin(), row.end(), 0);
      std::vector<float> values(2 * kBytes + SimdProbes::kStep, -1);
      probes.dequantize({dtype, row.data(), scales.data(), kBytes, step, groups}, values.data());

      auto value = values.begin();
      for (int byte = 0; byte < kBytes; ++byte) {
        const std::uint16_t* pair = &scales[byte / (kBytes / groups) * 2];
        for (const double code : decode(dtype, row[byte * step])) {
          const float expected = code * kFloat16.value(pair[0]) + kFloat16.value(pair[1]);
          ASSERT_TRUE(*value == expected || (std::isnan(*value) && std::isnan(expected)))
              << *value << " is not " << expected << " at byte " << byte;
          ++value;
        }
      }
      ASSERT_EQ(std::count(value, value + probes.lanes, 0), probes.lanes);
    }
  }
}

/// Small integers, whose products and sums are exact in every dtype.
std::vector<float> draw_integers(std::mt19937& random, int count) {
  std::vector<float> values(count + SimdProbes::kStep);
  for (float& value : values) value = static_cast<float>(random() % 17) - 8;
  return values;
}

TEST_P(Simd, MultipliesAtAnyExtents) {
  for (int trial = 0; trial < 600; ++trial) {
    std::mt19937 random(trial);
    const int rows = 1 + trial % 23, columns = 1 + random() % SimdProbes::kLargest;
    const int depth = random() % 40;
    const DType dtype = std::array{DType::kFloat32, DType::kFloat16, DType::kBFloat16}[trial % 3];
    const bool rescales = trial % 2 == 0;
    auto a = draw_integers(random, rows * depth), b = draw_integers(random, depth * columns);
    const auto old = draw_integers(random, rows * columns),
               factors = draw_integers(random, columns);
    auto stored_a = a, stored_b = b, c = old;
    probes.narrow(dtype, stored_a.data(), 1, a.data(), rows * depth);
    probes.narrow(dtype, stored_b.data(), 1, b.data(), depth * columns);
    probes.multiply({dtype, stored_a.data(), stored_b.data(), c.data(), rows, columns, depth,
                     rescales ? factors.data() : nullptr});

    auto expected = old;
    for (int i = 0; i < rows * columns; ++i) {
      expected[i] *= rescales ? factors[i % columns] : 0;
      for (int k = 0; k < depth; ++k) {
        expected[i] += a[i / columns * depth + k] * b[k * columns + i % columns];
      }
    }
    ASSERT_EQ(c, expected) << rows << " x " << columns << " x " << depth;
  }
}

}  // namespace
}  // namespace warploom::cpu
