#pragma once

#include "core/portable/sparse24/layout.h"

#ifdef __CUDACC_RTC__
#define WARPLOOM_UNROLLED _Pragma("unroll")
#else
#define WARPLOOM_UNROLLED _Pragma("GCC unroll 16")
#endif

namespace warploom::sparse24 {

/// What a pass over the matrix does. The first five prune and pack, and are the values of `Keep`.
enum class Pass : u8 {
  kLargest,
  kLargestAbs,
  kCausal1122,
  kLargestInRows,
  kLargestAbsInRows,
  kPackLike,  ///< Packs by a given mask.
  kApplyMask,
  kUnpack,
};

constexpr int kPatch = 8;  ///< The side of the square that a thread takes at a time.

struct Dense {
  void* data;
  i64 row_stride, column_stride;
};

struct Problem {
  int rows, columns;
  Dense in, out;
  /// For each 4 x 4 tile of the padded matrix, row by row. Bit 4 r + c keeps its element (r, c).
  u16* mask;
  Packed packed, transposed;
  float pruned_factor, kept_factor;
};

/// The bits of a float type, given as the number of its DType.
template <int kDType>
struct Bits {
  using Stored = u16;
  using Key = u32;
  static constexpr u32 kSign = 0x8000, kInfinity = kDType == 1 ? 0x7c00 : 0x7f80;
};
template <>
struct Bits<0> {
  using Stored = u32;
  using Key = u64;
  static constexpr u32 kSign = 0x80000000, kInfinity = 0x7f800000;
};

}  // namespace warploom::sparse24
