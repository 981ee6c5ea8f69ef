#pragma once

// The packed form of int4 weights, which every device reads as it is stored.
//
// A matrix is cut into panels of 64 outputs, and a panel into blocks of 128 inputs. A block has a
// column of words for each output: 16 rows of eight codes, then one row of Grids for each group.
// With outputs side by side, a CPU's vector needs no sum across its lanes. The order of the codes
// is that in which a tensor core's threads hold them.

#include "core/portable/base.h"

namespace warploom::int4 {

constexpr int kBlockOutputs = 64, kBlockInputs = 128;
constexpr int kWordCodes = 8, kCodeBits = 4, kLargestCode = 15;
constexpr int kCodeRows = kBlockInputs / kWordCodes;
/// The smallest group. Its codes fill four rows.
constexpr int kChunkInputs = 32, kChunkRows = kChunkInputs / kWordCodes;
constexpr int kBlockChunks = kBlockInputs / kChunkInputs;

WARPLOOM_INLINE constexpr int block_rows(int group_size) {
  return kCodeRows + kBlockInputs / group_size;
}

/// The input, within its block, of a word's code. Codes c and c + 4 are neighbours, so one mask
/// puts them in the two halves of a word.
WARPLOOM_INLINE constexpr int input_of(int row, int code) {
  return row / kChunkRows * kChunkInputs + code % 4 * 8 + row % kChunkRows * 2 + code / 4;
}

WARPLOOM_INLINE u32 bits_of(float value) {
#ifdef __CUDACC_RTC__
  return __float_as_uint(value);
#else
  return __builtin_bit_cast(u32, value);
#endif
}

WARPLOOM_INLINE float float_of(u32 bits) {
#ifdef __CUDACC_RTC__
  return __uint_as_float(bits);
#else
  return __builtin_bit_cast(float, bits);
#endif
}

/// The 16 values of a group: code * scale + shift. Both are bfloat16, and so exact in float16 too
/// (from 2^-17 up). One multiply-add in either type then gives the weight, correctly rounded.
struct Grid {
  static constexpr u32 kHighHalf = 0xffff0000;

  u32 bits;  ///< The scale is in the low half.

  /// Rounds outwards, so that no weight is clipped. Numbers are NaN above kLargest and zero below
  /// kSmallest, which keeps the kernels' intermediate values finite and normal.
  WARPLOOM_INLINE static Grid covering(float low, float high) {
    constexpr u32 kNan = 0x7fc07fc0;
    constexpr float kSmallest = 0x1p-64F, kLargest = 0x1p32F;
    const auto away_from_zero = [](float x) { return (bits_of(x) + ~kHighHalf) & kHighHalf; };
    if (!(-kLargest <= low && low <= high && high <= kLargest)) return {kNan};
    u32 shift = low < 0 ? away_from_zero(low) : bits_of(low) & kHighHalf;
    if (-kSmallest < low && low < kSmallest) shift = 0;
    const float step = (high - float_of(shift)) / kLargestCode;
    return {shift | (step < kSmallest ? 0 : away_from_zero(step) >> 16)};
  }

  WARPLOOM_INLINE float scale() const { return float_of(bits << 16); }
  WARPLOOM_INLINE float shift() const { return float_of(bits & kHighHalf); }
};

/// A matrix of floating-point numbers. Strides are in elements.
struct Strided {
  void* data;
  i64 row_stride, column_stride;
};

struct Weight {
  u32* blocks;
  int outputs, inputs, group_size;

  WARPLOOM_INLINE constexpr int panels() const { return ceil_div(outputs, kBlockOutputs); }
  WARPLOOM_INLINE constexpr int panel_blocks() const { return ceil_div(inputs, kBlockInputs); }
  WARPLOOM_INLINE constexpr int block_words() const {
    return block_rows(group_size) * kBlockOutputs;
  }
  WARPLOOM_INLINE u32* block(int panel, int index) const {
    return blocks + (i64{panel} * panel_blocks() + index) * block_words();
  }
};

enum class Direction : u8 { kQuantize, kDequantize };

/// Between a matrix [outputs, inputs] and its packed form.
struct Conversion {
  Strided matrix;
  Weight weight;
  int dtype;
  Direction direction;
};

/// out = x weight^T + bias
struct Linear {
  Weight weight{};
  Strided x{}, bias{}, out{};  ///< The bias is one row, or null.
  int rows = 0, dtype = 0;
};

}  // namespace warploom::int4
