#pragma once

#include "core/portable/band.h"

namespace warploom {

constexpr int kPatternBlock = 128;
constexpr int kPatternWords = kPatternBlock / 32;

// A line of 128 bits is dealt to four words as a tensor core deals an accumulator's columns to the
// four threads that share a row, so a thread's mask is one word.
WARPLOOM_INLINE constexpr int pattern_word(int column) { return column / 2 % 4; }
WARPLOOM_INLINE constexpr int pattern_bit(int column) { return column / 8 * 2 + column % 2; }

struct PatternBlock {
  static constexpr int kFull = -1;

  int place;  ///< Along its line, in blocks.
  int bits;   ///< For PatternTable::line_bits, or kFull.
};

/// Reads a PatternView. A wrong entry gives a wrong mask, but no read outside the three tensors.
struct PatternTable {
  const int* offsets = nullptr;  ///< Null without a pattern.
  const PatternBlock* blocks = nullptr;
  const u32* bits = nullptr;
  int heads = 0, lines = 0, block_count = 0, partial_count = 0;

  /// The entries, for `block`, of the line that holds queries or keys [128 line, 128 line + 128).
  WARPLOOM_INLINE constexpr Interval entries(Side side, int head, int line) const {
    if (line >= lines) return {0, 0};
    const i64 list = static_cast<int>(side) * heads + (heads == 1 ? 0 : head);
    const int* first = offsets + list * (lines + 1) + line;
    return {clamped(first[0], 0, block_count), clamped(first[1], 0, block_count)};
  }
  WARPLOOM_INLINE constexpr PatternBlock block(Side side, int entry) const {
    const PatternBlock found = blocks[static_cast<i64>(side) * block_count + entry];
    return {clamped(found.place, 0, lines - 1),
            clamped(found.bits, PatternBlock::kFull, partial_count - 1)};
  }
  /// The words of query or key `index` in a partial block.
  WARPLOOM_INLINE constexpr const u32* line_bits(Side side, int partial, int index) const {
    const i64 block = static_cast<i64>(side) * partial_count + partial;
    return bits + (block * kPatternBlock + index % kPatternBlock) * kPatternWords;
  }
};

}  // namespace warploom
