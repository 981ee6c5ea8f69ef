#pragma once

// How a 2:4 matrix is packed, on every device: as Hopper's sparse tensor cores read it from shared
// memory, so that a plain copy brings it there.

#include "core/portable/base.h"

namespace warploom::sparse24 {

constexpr int kGroup = 4;  ///< Neighbours along a row, of which two are stored.
constexpr int kPanelRows = 128, kPanelColumns = 64;
constexpr int kPanelValues = kPanelRows * kPanelColumns / 2;
constexpr int kPanelPositionBytes = kPanelRows * kPanelColumns / (2 * kGroup);
constexpr int kStripColumns = 16;

/// Both sides of a matrix are padded to this, so that its transpose is whole panels too.
constexpr int kPadding = kPanelRows;

/// Panels run down the matrix first.
WARPLOOM_INLINE constexpr i64 panel_of(int row, int column, int rows) {
  return i64{column / kPanelColumns} * ceil_div(rows, kPanelRows) + row / kPanelRows;
}

// These locate, in a panel, the two groups of a row that begin at a multiple of 8 columns.

/// Their four values. A panel is four strips, each of which is row-major.
WARPLOOM_INLINE constexpr u32 value_index(u32 row, u32 column) {
  return (column / kStripColumns * kPanelRows + row) * (kStripColumns / 2) +
         column % kStripColumns / 2;
}

/// Their byte: two bits for each value's place in its group, lowest first. Thread t of the block's
/// eight warps needs word t, which covers one strip of two rows that are 8 apart.
WARPLOOM_INLINE constexpr u32 position_index(u32 row, u32 column) {
  const u32 word = row / 16 * 32 + row % 8 * 4 + column / kStripColumns;
  return 4 * word + row / 8 % 2 * 2 + column / 8 % 2;
}

/// A packed matrix. Null stands for none.
struct Packed {
  void* values;
  u8* positions;
};

}  // namespace warploom::sparse24
