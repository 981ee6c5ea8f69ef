#pragma once

#include "cuda/kernels/rowwise/cursor.cuh"
#include "cuda/kernels/rowwise/place.cuh"
#include "cuda/kernels/rowwise/sample.cuh"
#include "cuda/kernels/rowwise/stages.cuh"

namespace warploom {

/// Brings a segment of the row on chip: kPieces pieces for each thread, in registers or in shared
/// memory. Unless the kernel streams, that is all of the row or strip, so memory is read once, and
/// all of a thread's loads are in flight together.
class RowHolder : public RowCursor {
 public:
  WARPLOOM_INLINE RowHolder(const RowParams& params, int strip, int first_row)
      : RowCursor(params, strip), first_row_(first_row) {}

  static constexpr bool kSamplesMean = RowSample::kUsed;
  WARPLOOM_INLINE float sampled_mean() const {
    return kStages > 1 ? sampled_mean_ : sample_.mean();
  }

 protected:
  WARPLOOM_INLINE bool is_first_row() const { return number() == first_row_; }

  template <class Visit>
  WARPLOOM_INLINE void for_each_part(const Visit& visit) {
    visit(body_);
    if constexpr (kFringe > 0) visit(fringe_);
  }

  /// Columns from `end` on need not be read.
  WARPLOOM_INLINE void hold(int end) {
    readable_ = end;
    if (kStages < 2 || is_first_row()) load_sample(0);
    if constexpr (kStages > 1 && RowSample::kUsed) {
      sampled_mean_ = sample_.mean();
      load_sample(1);  // Ahead of the copies, behind which it would have to wait.
    }
    if constexpr (kStages > 0) refill_stages();
    if constexpr (!kStreams) hold_segment();
    if constexpr (kPrefetches) prefetch_next_row();
    if constexpr (kStages > 0) wait_for_batches<kStages - 1>();
  }

  WARPLOOM_INLINE void hold_segment() {
    for_each_part([&]<class Part>(Part& part) {
#pragma unroll
      for (int slot = 0; slot < kRowInputs; ++slot) {
        if (!is_present(slot) || (Part::kBody && kStages > 0)) continue;
#pragma unroll
        for (auto& piece : part.held[slot]) piece.clear();
        for_each_piece(part, [&](int piece) {
          if (kCausal && column_of(part, piece) >= readable_) return;
          if (Part::kBody && is_shifted(slot)) {
            part.held[slot][piece].load_around(type_of(slot), address(part, piece, slot));
          } else {
            part.held[slot][piece].template load<kRowLoad>(type_of(slot),
                                                           address(part, piece, slot));
          }
        });
      }
    });
#pragma unroll
    for (int slot = 0; slot < kRowInputs; ++slot) {
      if (!is_shifted(slot)) continue;
#pragma unroll
      for (auto& piece : body_.held[slot])
        piece.settle(type_of(slot), along(slot, start_of(slot), body().begin));
    }
  }

  template <class Part>
  WARPLOOM_INLINE void fetch(Place<Part>& at, int slot) const {
    auto& input = at.inputs[slot];
    if (Part::kBody && Stages::hold(slot)) {
      if constexpr (Part::kBody) stages_.read(slot, at.piece, input);
    } else if (slot < kRowInputs) {
      if (kIsWideNorm) at.part.held[slot][at.piece].disguise(type_of(slot));
      input = at.part.held[slot][at.piece];
    } else if (Part::kBody && is_shifted(slot)) {
      input.template load_around<Load::kConstant>(type_of(slot), address(at.part, at.piece, slot));
      input.settle(type_of(slot), along(slot, start_of(slot), body().begin));
    } else {
      input.template load<kVectorLoad>(type_of(slot), address(at.part, at.piece, slot));
    }
  }

  const int first_row_;

 private:
  static constexpr Load kRowLoad =
      is_present(kOut) || is_present(kOutX) ? Load::kOrdered : Load::kOnce;
  /// Left free, the compiler loads all of a weight and converts all of a row early, and spills.
  static constexpr bool kIsWideNorm = static_cast<RowOp>(kOp) == RowOp::kNorm && kPieces > 1;
  static constexpr Load kVectorLoad =
      kIsWideNorm || (kLanes > 1 && kPieces > 4 && !kSumsRows) ? Load::kOrdered : Load::kConstant;

  WARPLOOM_INLINE void load_sample(int turns) {
    if constexpr (RowSample::kUsed) {
      for_each_later_input(turns, [&](int slot, char* start) { sample_.load(slot, start); });
    }
  }

  WARPLOOM_INLINE void refill_stages() {
    if (Stages::hold(kWeight) && is_first_row()) {
      for_each_piece(body_, [&](int piece) {
        stages_.start_copy(0, kWeight, piece, address(body_, piece, kWeight));
      });
    }
    stages_.advance();
    for (int turns = is_first_row() ? 0 : kStages - 1; turns < kStages; ++turns) {
      for_each_later_input(turns, [&](int slot, char* start) {
        for_each_piece(body_, [&](int piece) {
          if (kCausal && column_of(body_, piece) >= readable_) return;
          stages_.start_copy(turns, slot, piece, address(body_, piece, slot, start));
        });
      });
      commit_copies();
    }
  }

  /// Keeps memory busy while the team works on this row, at no cost in registers.
  WARPLOOM_INLINE void prefetch_next_row() const {
    for_each_later_input(1, [&](int slot, char* start) {
      if (__CUDA_ARCH__ >= 900 && kLanes * bytes_of(type_of(slot)) >= 16 && !is_shifted(slot)) {
        const int first = body().begin + origin_, columns = lesser(body().end - first, kSegment);
        if (leads() && columns > 0) {
          prefetch_to_l2(along(slot, start, first), columns * bytes_of(type_of(slot)));
        }
      } else {
        for_each_piece(body_,
                       [&](int piece) { prefetch_to_l2(address(body_, piece, slot, start)); });
      }
    });
  }

  int readable_;
  RowSample sample_;
  float sampled_mean_;
  Stages stages_;
  Body body_;
  Fringe fringe_;
};

}  // namespace warploom
