#pragma once

#include "cuda/kernels/rowwise/variant.cuh"

namespace warploom {

/// The two parts of a row. Its body is aligned pieces. If the row does not begin and end on a
/// piece's bounds, single elements at both ends make up a fringe.
template <int kPartLanes, int kPartPieces, bool kIsBody>
struct Part {
  static constexpr int kWide = kPartLanes, kCount = kPartPieces;
  static constexpr bool kBody = kIsBody;

  Piece<kWide> held[kRowInputs][kCount];
  float kept[kCount][kWide];
  float sums[kRowSums][kCount][kWide] = {};
};
using Body = Part<kLanes, kPieces, true>;
using Fringe = Part<1, greater(kFringe, 1), false>;

/// Knows where a team's row lies, and which of its columns are this thread's.
class RowCursor {
 public:
  WARPLOOM_INLINE RowCursor(const RowParams& params, int strip)
      : params_(params), origin_(strip * kSegment) {}

  WARPLOOM_INLINE void move_to(int number) {
    number_ = number;
    coordinates_ = problem().locate(number, kAxes);
#pragma unroll
    for (int& outer : outers_) outer = coordinates_.along[0];
    find_body();
  }
  WARPLOOM_INLINE void redirect(Slot slot, int outer) {
    outers_[slot] = outer;
    if (slot == kLeader) find_body();
  }

  WARPLOOM_INLINE const RowProblem& problem() const { return params_.problem; }
  WARPLOOM_INLINE int number() const { return number_; }
  WARPLOOM_INLINE int outer() const { return coordinates_.along[0]; }
  static WARPLOOM_INLINE bool leads() { return RowTeam::member() == 0; }

 protected:
  /// Calls visit(piece) for each piece that this thread has of a part.
  template <class Visit>
  WARPLOOM_INLINE void for_each_piece(const Body& part, const Visit& visit) const {
    const int left = body().end - column_of(part, 0);
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      if (piece < kSurePieces || piece * kPieceStep < left) visit(piece);
    }
  }
  template <class Visit>
  WARPLOOM_INLINE void for_each_piece(const Fringe& part, const Visit& visit) const {
#pragma unroll
    for (int piece = 0; piece < kFringe; ++piece) {
      if (origin_ == 0 && column_of(part, piece) < problem().width) visit(piece);
    }
  }

  WARPLOOM_INLINE int column_of(const Body&, int piece) const {
    return body().begin + origin_ + RowTeam::member() * kLanes + piece * kPieceStep;
  }
  WARPLOOM_INLINE int column_of(const Fringe&, int piece) const {
    const int place = RowTeam::member() + piece * kTeam;
    return place < body().begin ? place : place + body().end - body().begin;
  }

  WARPLOOM_INLINE Interval body() const {
    return kFringe > 0 ? span_ : Interval{0, problem().width};
  }

  WARPLOOM_INLINE char* start_of(int slot) const {
    if (slot == kWeight || slot == kBias) return start_of(slot, {}, 0);
    return start_of(slot, coordinates_, outers_[slot]);
  }
  /// The address `columns` further along a row.
  WARPLOOM_INLINE char* along(int slot, char* from, int columns) const {
    const i64 step = kAdjacent ? 1 : problem().operands[slot].step;
    return from + columns * step * bytes_of(type_of(slot));
  }
  /// Spelt so that a thread's pieces of the body lie at constant offsets from one address.
  template <class Part>
  WARPLOOM_INLINE char* address(const Part& part, int piece, int slot, char* start) const {
    if constexpr (!Part::kBody) return along(slot, start, column_of(part, piece));
    return along(slot, along(slot, start, column_of(part, 0)), piece * kPieceStep);
  }
  template <class Part>
  WARPLOOM_INLINE char* address(const Part& part, int piece, int slot) const {
    return address(part, piece, slot, start_of(slot));
  }

  /// Calls visit(slot, start) for the inputs of the team's row `turns` from now, if it has one.
  template <class Visit>
  WARPLOOM_INLINE void for_each_later_input(int turns, const Visit& visit) const {
    if (turns > 0 && problem().rows - number_ <= turns * params_.row_step) return;
    const RowCoordinates later = problem().locate(number_ + turns * params_.row_step, kAxes);
#pragma unroll
    for (int slot = 0; slot < kRowInputs; ++slot) {
      if (!is_present(slot)) continue;
      visit(slot, start_of(slot, later, later.along[0]));
    }
  }

  const RowParams& params_;
  int origin_;  ///< Of the segment, within the body.

 private:
  static constexpr Slot kLeader = leading_slot([](int slot) { return is_present(slot); });

  WARPLOOM_INLINE char* start_of(int slot, const RowCoordinates& row, int outer) const {
    const RowOperand& operand = problem().operands[slot];
    return static_cast<char*>(operand.data) +
           operand.offset(kAxes, row, outer) * bytes_of(type_of(slot));
  }

  WARPLOOM_INLINE void find_body() {
    if constexpr (kFringe > 0) {
      // A shifted operand is read beyond each piece, and that must stay within the row.
      constexpr int kMargin = kShifted != 0 ? kLanes : 0;
      const u32 start = reinterpret_cast<u64>(start_of(kLeader));
      span_.begin = kMargin + (0 - start / bytes_of(type_of(kLeader))) % kLanes;
      span_.end = span_.begin + (problem().width - kMargin - span_.begin & -kLanes);
    }
  }

  int number_;
  Interval span_;
  RowCoordinates coordinates_;
  int outers_[kSlots];
};

}  // namespace warploom
