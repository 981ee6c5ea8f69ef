#pragma once

#include "core/portable/base.h"

namespace warploom {

/// A matrix of 16-bit pieces in shared memory, one plane for each piece. ldmatrix reads 16 bytes of
/// each of 8 rows at once, and these must lie in different banks. Rows of 64, 128, ... columns get
/// that by permuting their chunks; any other row takes up an odd number of chunks.
struct MatrixLayout {
  int rows = 0, columns = 0, pieces = 1;

  WARPLOOM_INLINE constexpr bool swizzled() const {
    return columns >= 64 && (columns & (columns - 1)) == 0;
  }
  WARPLOOM_INLINE constexpr int row_bytes() const {
    return swizzled() ? 2 * columns : (columns / 8 | 1) * 16;
  }
  WARPLOOM_INLINE constexpr int plane_bytes() const { return rows * row_bytes(); }
  WARPLOOM_INLINE constexpr int bytes() const { return pieces * plane_bytes(); }
};

}  // namespace warploom
