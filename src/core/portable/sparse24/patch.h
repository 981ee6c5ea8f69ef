#pragma once

// The passes over a 2:4 matrix, on one square of 8 x 8. That is a whole byte of positions in each
// of its rows and columns.

#include "core/portable/sparse24/prune.h"

namespace warploom::sparse24 {

template <class Bits>
class Patch {
  using Stored = typename Bits::Stored;

 public:
  /// What a line of the patch stores.
  struct alignas(4 * sizeof(Stored)) Kept {
    Stored values[kPatch / 2];
  };

  WARPLOOM_INLINE Patch(const Problem& problem, int row, int column)
      : problem_(problem), row_(row), column_(column) {}

  WARPLOOM_INLINE void load_and_prune(Pass pass) {
    const Pruner<Bits> pruner(pass);
    load(pruner.least());
    if (pass == Pass::kPackLike) {
      load_masks();
    } else {
      for_each<2>([&](int down, int across) {
        const u32 mask = pruner.mask_of([&](int row, int column) {
          return at_[kGroup * down + row][kGroup * across + column];
        });
        mask_at(down, across) = masks_[down][across] = mask & inside(down, across);
      });
    }
    clear_pruned();
  }

  /// Calls put(row, column, Kept, positions) for each row of the patch, or of its transpose.
  template <bool kTransposed, class Put>
  WARPLOOM_INLINE void pack(Put put) const {
    WARPLOOM_UNROLLED
    for (int line = 0; line < kPatch; ++line) {
      Kept kept;
      u32 positions = 0;
      WARPLOOM_UNROLLED
      for (int group = 0; group < 2; ++group) {
        const auto value = [&](int i) {
          return kTransposed ? at_[kGroup * group + i][line] : at_[line][kGroup * group + i];
        };
        const u32 both =
            positions_of(kTransposed ? column_bits(masks_[group][line / kGroup], line % kGroup)
                                     : row_bits(masks_[line / kGroup][group], line % kGroup));
        kept.values[2 * group] = (both & 1) != 0 ? value(1) : (both & 2) != 0 ? value(2) : value(0);
        kept.values[2 * group + 1] = (both & 8) == 0   ? value(1)
                                     : (both & 4) == 0 ? value(2)
                                                       : value(3);
        positions |= both << 4 * group;
      }
      put((kTransposed ? column_ : row_) + line, kTransposed ? row_ : column_, kept, positions);
    }
  }

  WARPLOOM_INLINE void unpack() {
    const i64 panel = panel_of(row_, column_, problem_.rows);
    const Stored* values =
        static_cast<const Stored*>(problem_.packed.values) + panel * kPanelValues;
    const u8* positions = problem_.packed.positions + panel * kPanelPositionBytes;
    WARPLOOM_UNROLLED
    for (int line = 0; line < kPatch; ++line) {
      const u32 row = row_ % kPanelRows + line, column = column_ % kPanelColumns;
      const Kept kept = *reinterpret_cast<const Kept*>(values + value_index(row, column));
      const u32 places = positions[position_index(row, column)];
      WARPLOOM_UNROLLED
      for (u32 i = 0; i < kPatch; ++i) {
        const u32 first = i / kGroup * 2, both = places >> 2 * first;
        at_[line][i] = both % 4 == i % kGroup       ? kept.values[first]
                       : both / 4 % 4 == i % kGroup ? kept.values[first + 1]
                                                    : 0;
      }
    }
    store();
  }

  /// `times(bits, factor)` multiplies and rounds. A factor of zero gives zero, even of NaN.
  template <class Times>
  WARPLOOM_INLINE void apply_mask(Times times) {
    load(0);
    load_masks();
    if (problem_.pruned_factor == 0 && problem_.kept_factor == 1) {
      clear_pruned();
    } else {
      for_each<kPatch>([&](int row, int column) {
        const float factor = keeps(row, column) ? problem_.kept_factor : problem_.pruned_factor;
        at_[row][column] = factor == 0 ? 0 : times(at_[row][column], factor);
      });
    }
    store();
  }

 private:
  struct alignas(16) Line {
    Stored values[kPatch];
  };

  template <int kSide, class Visit>
  WARPLOOM_INLINE static void for_each(Visit visit) {
    WARPLOOM_UNROLLED
    for (int row = 0; row < kSide; ++row) {
      WARPLOOM_UNROLLED
      for (int column = 0; column < kSide; ++column) visit(row, column);
    }
  }

  WARPLOOM_INLINE static u32 row_bits(u32 mask, int row) { return mask >> kGroup * row & 15; }
  WARPLOOM_INLINE static u32 column_bits(u32 mask, int column) {
    return (mask >> column & 0x1111) * 0x1248 >> 12 & 15;
  }

  /// The two rising places that are stored of a group with these kept elements. Where fewer are
  /// kept, a pruned one fills in, as zero.
  WARPLOOM_INLINE static u32 positions_of(u32 kept) {
    return static_cast<u32>(0x444e4dcc49884444 >> 4 * kept) & 15;
  }

  WARPLOOM_INLINE bool keeps(int row, int column) const {
    return (masks_[row / kGroup][column / kGroup] >> (row % kGroup * kGroup + column % kGroup) &
            1) != 0;
  }

  WARPLOOM_INLINE u16& mask_at(int down, int across) const {
    const i64 tiles_across = round_up(problem_.columns, kPadding) / kGroup;
    return problem_.mask[(row_ / kGroup + down) * tiles_across + column_ / kGroup + across];
  }

  WARPLOOM_INLINE void load_masks() {
    for_each<2>([&](int down, int across) { masks_[down][across] = mask_at(down, across); });
  }

  WARPLOOM_INLINE void clear_pruned() {
    for_each<kPatch>(
        [&](int row, int column) { at_[row][column] &= keeps(row, column) ? ~0U : 0; });
  }

  /// The mask of a tile's elements that exist.
  WARPLOOM_INLINE u32 inside(int down, int across) const {
    const int rows = clamped(problem_.rows - row_ - kGroup * down, 0, kGroup);
    const int columns = clamped(problem_.columns - column_ - kGroup * across, 0, kGroup);
    return ((1 << columns) - 1) * 0x1111 & ((1 << kGroup * rows) - 1);
  }

  /// Calls whole(Line&, element) for each row or column if they are aligned runs, where element(i)
  /// is the patch's own. Or else calls single(Stored*, whether it exists, element) for each one.
  template <class Whole, class Single>
  WARPLOOM_INLINE void move(const Dense& dense, Whole whole, Single single) {
    Stored* corner =
        static_cast<Stored*>(dense.data) + row_ * dense.row_stride + column_ * dense.column_stride;
    const int rows = problem_.rows - row_, columns = problem_.columns - column_;
    const auto has_lines = [&](i64 along, i64 between) {
      return lesser(rows, columns) >= kPatch && along == 1 &&
             (reinterpret_cast<u64>(corner) | between * sizeof(Stored)) % alignof(Line) == 0;
    };
    if (has_lines(dense.column_stride, dense.row_stride)) {
      WARPLOOM_UNROLLED
      for (int row = 0; row < kPatch; ++row) {
        whole(*reinterpret_cast<Line*>(corner + row * dense.row_stride),
              [&](int i) -> u32& { return at_[row][i]; });
      }
    } else if (has_lines(dense.row_stride, dense.column_stride)) {
      WARPLOOM_UNROLLED
      for (int column = 0; column < kPatch; ++column) {
        whole(*reinterpret_cast<Line*>(corner + column * dense.column_stride),
              [&](int i) -> u32& { return at_[i][column]; });
      }
    } else {
      for_each<kPatch>([&](int row, int column) {
        Stored* element = corner + row * dense.row_stride + column * dense.column_stride;
        single(element, row < rows && column < columns, at_[row][column]);
      });
    }
  }

  WARPLOOM_INLINE void load(u32 beyond_edge) {
    move(
        problem_.in,
        [](const Line& from, auto own) {
          const Line line = from;
          WARPLOOM_UNROLLED
          for (int i = 0; i < kPatch; ++i) own(i) = line.values[i];
        },
        [&](const Stored* from, bool exists, u32& own) { own = exists ? *from : beyond_edge; });
  }

  WARPLOOM_INLINE void store() {
    move(
        problem_.out,
        [](Line& to, auto own) {
          Line line;
          WARPLOOM_UNROLLED
          for (int i = 0; i < kPatch; ++i) line.values[i] = own(i);
          to = line;
        },
        [](Stored* to, bool exists, u32 own) {
          if (exists) *to = own;
        });
  }

  const Problem& problem_;
  const int row_, column_;
  u32 at_[kPatch][kPatch];
  u32 masks_[2][2];
};

}  // namespace warploom::sparse24
