#pragma once

// Which elements of a 4 x 4 tile stay. Every rule visits them in some order, and keeps each one
// whose row and column still have room.

#include "core/portable/sparse24/problem.h"

namespace warploom::sparse24 {

/// Puts the greater key first. The next two are Batcher's odd-even merge sort.
template <class Key>
WARPLOOM_INLINE void order_pair(Key& first, Key& second) {
  const Key low = lesser(first, second);
  first = greater(first, second), second = low;
}

template <int kCount, int kStep = 1, class Key>
WARPLOOM_INLINE void merge_halves(Key* keys) {
  if constexpr (2 * kStep < kCount) {
    merge_halves<kCount, 2 * kStep>(keys);
    merge_halves<kCount, 2 * kStep>(keys + kStep);
    WARPLOOM_UNROLLED
    for (int i = kStep; i < kCount - kStep; i += 2 * kStep) order_pair(keys[i], keys[i + kStep]);
  } else {
    order_pair(keys[0], keys[kStep]);
  }
}

template <int kCount, class Key>
WARPLOOM_INLINE void sort_falling(Key* keys) {
  if constexpr (kCount > 1) {
    sort_falling<kCount / 2>(keys);
    sort_falling<kCount / 2>(keys + kCount / 2);
    merge_halves<kCount>(keys);
  }
}

template <class Bits>
class Pruner {
 public:
  /// A GPU kernel's rule is a constant, so its branches vanish.
  WARPLOOM_INLINE explicit Pruner(Pass rule)
      : signed_(rule != Pass::kLargestAbs && rule != Pass::kLargestAbsInRows),
        row_by_row_(rule >= Pass::kCausal1122),
        limited_(rule >= Pass::kLargestInRows ? kRowBits : kRowBits | kColumnBits),
        limited_to_one_(rule == Pass::kCausal1122 ? row_bit(0) | row_bit(1) : 0) {}

  /// What stands beyond the matrix's edge. Coming later in its row or column, it loses every tie.
  WARPLOOM_INLINE u32 least() const { return signed_ ? Bits::kSign | Bits::kInfinity : 0; }

  /// `value(row, column)` gives an element's bits.
  template <class Value>
  WARPLOOM_INLINE u32 mask_of(Value value) const {
    Key keys[kTile];
    WARPLOOM_UNROLLED
    for (int i = 0; i < kTile; ++i) keys[i] = key_of(value(i / kGroup, i % kGroup), i);
    WARPLOOM_UNROLLED
    for (int first = 0; first < kTile; first += kGroup) sort_falling<kGroup>(keys + first);
    if (!row_by_row_) {
      merge_halves<kTile / 2>(keys), merge_halves<kTile / 2>(keys + kTile / 2);
      merge_halves<kTile>(keys);
    }

    u32 begun = limited_to_one_, full = 0, mask = 0;
    WARPLOOM_UNROLLED
    for (const Key whole_key : keys) {
      const auto key = static_cast<u32>(whole_key);
      const bool has_room = (key & full) == 0;
      const u32 lines = has_room ? key & limited_ : 0;
      full |= begun & lines;
      begun |= lines;
      mask |= u32{has_room} << key % 32;
    }
    return mask;
  }

 private:
  using Key = typename Bits::Key;

  static constexpr int kTile = kGroup * kGroup;
  static constexpr u32 kRowBits = 0xf000, kColumnBits = 0x0f00;

  WARPLOOM_INLINE static constexpr u32 row_bit(int row) { return 0x8000 >> row; }
  WARPLOOM_INLINE static constexpr u32 column_bit(int column) { return 0x800 >> column; }

  /// From the top: the value's rank, a bit for its row and one for its column, and its index. So
  /// ties go to the earlier element. NaN ranks highest, so that it is not pruned away unseen.
  WARPLOOM_INLINE Key key_of(u32 bits, int index) const {
    const u32 magnitude = bits & (Bits::kSign - 1);
    const bool negative = signed_ && bits - Bits::kSign <= Bits::kInfinity;
    const Key rank = negative ? Bits::kSign - magnitude : Bits::kSign + magnitude;
    return rank << 16 | row_bit(index / kGroup) | column_bit(index % kGroup) | index;
  }

  bool signed_, row_by_row_;
  u32 limited_, limited_to_one_;  ///< The bits of the lines that may keep only two, or only one.
};

}  // namespace warploom::sparse24
