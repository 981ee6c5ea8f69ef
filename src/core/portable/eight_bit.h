#pragma once

#include "core/portable/base.h"

namespace warploom::eight_bit {

/// A longer sum of int8 products could overflow 32 bits.
constexpr int kLongestExactSum = 1 << 16;

/// The scale of a row, from its largest magnitude, and what its elements are multiplied by.
struct RowScale {
  float scale, inverse;

  /// `largest` is NaN if any element is. Then, or if it is infinite, `inverse` is zero.
  WARPLOOM_INLINE RowScale(float largest, bool is_float8) {
    constexpr float kLeast = 0x1p-117F;  // Keeps both numbers normal.
    const float none_or_nan = largest * 0;
    scale = greater(largest, kLeast) * (is_float8 ? 1.0F / 448 : 1.0F / 127) + none_or_nan;
    inverse = none_or_nan == 0 ? 1 / scale : 0;
  }
};

/// Rounds float32 bits to the nearest e4m3, for magnitudes below 464. `Word` is u32 or a vector of
/// them. `shifted` has the bits of the magnitude plus kFloat8Shift.
constexpr float kFloat8Shift = 0x1p14F;  // Its last place is that of a subnormal code.
template <class Word>
WARPLOOM_INLINE Word float8_code(Word bits, Word shifted) {
  constexpr u32 kRebias = (127 - 7) << 23, kLeastNormal = (127 - 6) << 23;
  const Word magnitude = bits & 0x7fffffff;
  const Word normal = (magnitude - kRebias + 0x7ffff + (magnitude >> 20 & 1)) >> 20;
  return (magnitude < kLeastNormal ? shifted & 15 : normal) | (bits >> 24 & 0x80);
}

struct QuantizeProblem {
  const void* x;
  i64 row_stride, column_stride;
  u8* codes;
  float* scales;
  int rows, columns;
};

struct Codes {
  const u8* data;
  i64 row_stride, column_stride;
  const float* scales;
  int rows;
};

struct ProductProblem {
  Codes x, weight;
  int depth;
  const void* bias;  ///< Or null.
  void* out;
};

}  // namespace warploom::eight_bit
