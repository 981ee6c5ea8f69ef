#pragma once

#include <cstdint>

#include "warploom/tensor.h"

namespace warploom {

/// A boolean pattern, compiled to the 128 x 128 blocks that hold a visible pair. Each tensor is
/// contiguous int32, and its first axis is the side: 0 lists blocks by query, and 1 by key.
struct PatternView {
  /// [2, 1 or heads, lines + 1]: where each line of blocks starts in `blocks`. `lines` counts the
  /// blocks along the longer of the two axes.
  TensorView offsets{};
  /// [2, blocks, 2]: a block's place along its line, ascending; then its index in `bits`, or -1 if
  /// all of its pairs are visible.
  TensorView blocks{};
  /// [2, partial blocks, 128, 4]: one bit a pair, 128 for each query (side 0) or key (side 1).
  TensorView bits{};
  std::int64_t queries = 0, keys = 0;

  explicit operator bool() const { return static_cast<bool>(offsets); }
};

}  // namespace warploom
