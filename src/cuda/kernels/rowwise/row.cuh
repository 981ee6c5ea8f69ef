#pragma once

#include "cuda/kernels/rowwise/activation.cuh"
#include "cuda/kernels/rowwise/holder.cuh"

namespace warploom {

/// The `Row` of core/portable/rowwise/ops.h.
class DeviceRow : public RowHolder {
 public:
  using Value = float;
  using Sum = float;
  using Math = DeviceMath<Either<kOutType != 0 && kOutXType != 0 && kOutYType != 0, Half, float>>;

  static WARPLOOM_INLINE float infinity() { return warploom::infinity(); }
  static WARPLOOM_INLINE float log(float x) { return fast_log(x); }
  static WARPLOOM_INLINE float inverse_root(float x) { return rsqrtf(x); }
  static WARPLOOM_INLINE float maximum(float x, float peak) { return fmaxf(x, peak); }
  static WARPLOOM_INLINE Activated<Math> activate(float x) {
    return activate_with<static_cast<Activation>(kActivation), Math>(x);
  }

  static WARPLOOM_INLINE constexpr RowVariant variant() {
    return {static_cast<RowOp>(kOp),
            static_cast<Activation>(kActivation),
            kCentred,
            kLogarithm,
            kCausal,
            kSmoothed,
            kDropout};
  }
  static WARPLOOM_INLINE constexpr int dtype(int slot) { return type_of(slot); }
  static WARPLOOM_INLINE constexpr bool has(int slot) { return is_present(slot); }

  struct Segment {
    DeviceRow& row;

    template <class Visit>
    WARPLOOM_INLINE void for_each(const Visit& visit) const {
      row.visit_segment(visit, [](auto&) {});
    }
  };

  using RowHolder::RowHolder;

  WARPLOOM_INLINE void load() { load(problem().width); }
  WARPLOOM_INLINE void load(int end) {
    hold(end);
    // Only now, so that the row's loads need not wait for the seed's.
    if (kDropout && is_first_row()) stream_ = DropoutStream(*problem().seed, 0, 0);
  }
  WARPLOOM_INLINE float peek(Slot slot, int column) const {
    Piece<1> element;
    element.load(dtype(slot), along(slot, start_of(slot), column));
    return element.get(dtype(slot), 0);
  }

  template <class Visit>
  WARPLOOM_INLINE void for_each_segment(const Visit& visit) {
    Segment segment{*this};
    if constexpr (kStreams) {
      for (origin_ = 0; origin_ < (problem().width & -kLanes); origin_ += kSegment) {
        hold_segment();
        visit(segment);
      }
    } else {
      visit(segment);
    }
  }
  template <class Visit>
  WARPLOOM_INLINE void for_each(const Visit& visit) {
    for_each_segment([&](Segment& segment) { segment.for_each(visit); });
  }
  template <class Visit>
  WARPLOOM_INLINE void produce(const Visit& visit) {
    for_each_segment([&](Segment&) { visit_segment(visit, [&](auto& at) { store(at); }); });
  }
  WARPLOOM_INLINE void clear() {
    produce([](auto& at) { at.write(kOut, 0); });
  }
  static WARPLOOM_INLINE bool try_copy() { return false; }

  template <class... Values>
  WARPLOOM_INLINE Totals<sizeof...(Values)> sum(Values... values) {
    Totals<sizeof...(Values)> totals{{values...}};
    team_.reduce(totals, [](auto& parts, const auto& across) {
#pragma unroll
      for (float& part : parts.values) part = across(part, [](float a, float b) { return a + b; });
    });
    return totals;
  }
  WARPLOOM_INLINE Totals<2> join(float own_peak, float own_total) {
    Totals<2> whole{{own_peak, own_total}};
    team_.reduce(whole, [](Totals<2>& part, const auto& across) {
      const float peak = across(part[0], [](float a, float b) { return fmaxf(a, b); });
      const float total = __fmul_rn(part[1], fast_exp(part[0] - peak));
      part = {{peak, across(total, [](float a, float b) { return a + b; })}};
    });
    return whole;
  }

  /// After the team's last row, if it had any. Teams that share a block first add up their sums.
  WARPLOOM_INLINE void store_sums(bool had_rows) {
#pragma unroll
    for (int sum = 0; sum < kRowSums; ++sum) {
      if (kStreams || !has(kWeightGrad + sum)) continue;
      if constexpr (kTeamsInBlock == 1) {
        spill_sums(sum, partial_sums(sum, first_row_));
      } else {
        __shared__ alignas(16) float of_teams[kTeamsInBlock][kSegment + kLanes];
        __syncthreads();
        if (had_rows) spill_sums(sum, of_teams[threadIdx.x / kTeam]);
        __syncthreads();
        const int teams = lesser<int>(kTeamsInBlock, params_.row_step - blockIdx.x * kTeamsInBlock);
        for (int column = threadIdx.x; column < problem().width; column += kThreads) {
          float total = 0;
          for (int team = 0; team < teams; ++team) total += of_teams[team][column];
          partial_sums(sum, blockIdx.x)[column] = total;
        }
      }
    }
  }

 private:
  template <class Visit, class Finish>
  WARPLOOM_INLINE void visit_segment(const Visit& visit, const Finish& finish) {
    for_each_part([&]<class Part>(Part& part) {
      for_each_piece(part, [&](int piece) {
        // Or the compiler would read shared memory too far ahead, or keep what the last pass read.
        if (kStages > 0 && Part::kBody && piece % (kStages > 1 && kPieces > 4 ? 2 : kPieces) == 0)
          __syncwarp(__activemask());
        Place<Part> at{part, piece, column_of(part, piece)};
#pragma unroll
        for (int slot = 0; slot < kOut; ++slot) {
          if (has(slot)) fetch(at, slot);
        }
        if constexpr (kDropout) at.draw(stream_, number());
#pragma unroll
        for (int lane = 0; lane < Part::kWide; ++lane) {
          at.lane = lane;
          visit(at);
        }
        finish(at);
      });
    });
  }

  template <class Part>
  WARPLOOM_INLINE void store(Place<Part>& at) const {
#pragma unroll
    for (int slot = kOut; slot < kSlots; ++slot) {
      if (!has(slot)) continue;
      auto& values = at.results[slot - kOut];
      if (slot < kWeightGrad) {
        Piece<Part::kWide> stored;
        stored.set(dtype(slot), values);
        stored.store(dtype(slot), address(at.part, at.piece, slot));
      } else if (kStreams) {
        float* sums = aligned(partial_sums(slot - kWeightGrad, first_row_) + at.first_column);
#pragma unroll
        for (int lane = 0; lane < Part::kWide; ++lane) {
          if (!is_first_row()) values[lane] += sums[lane];
        }
#pragma unroll
        for (int lane = 0; lane < Part::kWide; ++lane) sums[lane] = values[lane];
      }
    }
  }

  WARPLOOM_INLINE float* partial_sums(int sum, int row) const {
    return params_.partial_sums[sum] + i64{row} * problem().width;
  }
  static WARPLOOM_INLINE float* aligned(float* sums) {
    return static_cast<float*>(__builtin_assume_aligned(sums, kFringe == 0 && kLanes > 1 ? 16 : 4));
  }
  WARPLOOM_INLINE void spill_sums(int sum, float* row) {
    for_each_part([&]<class Part>(Part& part) {
      for_each_piece(part, [&](int piece) {
        float* to = aligned(row + column_of(part, piece));
#pragma unroll
        for (int lane = 0; lane < Part::kWide; ++lane) to[lane] = part.sums[sum][piece][lane];
      });
    });
  }

  RowTeam team_;
  DropoutStream stream_;
};

}  // namespace warploom
