#pragma once

#include "cpu/rowwise/cursor.h"
#include "cpu/simd/math.h"

namespace warploom::cpu::WARPLOOM_ISA {

struct HostMath {
  using Value = Floats;
  static constexpr bool kHalfPrecision = false;

  static WARPLOOM_INLINE Floats exp2(Floats x) { return WARPLOOM_ISA::exp2(x); }
  static WARPLOOM_INLINE Floats reciprocal(Floats x) { return 1 / x; }
  static WARPLOOM_INLINE Floats magnitude(Floats x) { return WARPLOOM_ISA::magnitude(x); }
};

/// The `Row` of core/portable/rowwise/ops.h, over rows of `Element`.
template <RowOp kOp, class Element>
class HostRow : public RowCursor {
  using Stored = typename Element::Stored;

 public:
  using Value = Floats;
  using Math = HostMath;
  using RowCursor::RowCursor;

  static WARPLOOM_INLINE float infinity() { return kInfinity; }
  static WARPLOOM_INLINE float log(float x) { return __builtin_logf(x); }
  static WARPLOOM_INLINE float inverse_root(float x) { return 1 / __builtin_sqrtf(x); }
  static WARPLOOM_INLINE Floats maximum(Floats x, Floats peak) {
    return WARPLOOM_ISA::maximum(x, peak);
  }

  /// The branch is predicted, and saves compiling four ops for each activation.
  template <int kNumber = static_cast<int>(Activation::kSilu)>
  WARPLOOM_INLINE Activated<Math> activate(Floats x) const {
    constexpr auto kActivation = static_cast<Activation>(kNumber);
    if constexpr (kNumber > 0) {
      if (variant().activation != kActivation) return activate<kNumber - 1>(x);
    }
    return activate_with<kActivation, Math>(x);
  }

  /// One vector of the row.
  struct Place {
    const HostRow& row;
    i64 offset;
    Ints columns;

    WARPLOOM_INLINE Ints column() const { return columns; }
    WARPLOOM_INLINE Floats read(Slot slot) const {
      if (slot >= kWeight) return Float32::read(row.scratch_.slots[slot] + offset);
      return Element::read(reinterpret_cast<const Stored*>(row.starts_[slot]) + offset);
    }
    WARPLOOM_INLINE void write(Slot slot, Floats value) const {
      Element::write(reinterpret_cast<Stored*>(row.starts_[slot]) + offset, value);
    }
    WARPLOOM_INLINE void add_to(Slot slot, Floats value) const {
      store(row.scratch_.slots[slot] + offset, read(slot) + value);
    }
    WARPLOOM_INLINE Floats inside(Floats value, float fill) const {
      if constexpr (sizeof(Stored) != sizeof(float)) return value;
      return columns < row.block_.columns.end ? value : splat(fill);
    }
    WARPLOOM_INLINE Floats& kept() const {
      return *reinterpret_cast<Floats*>(row.scratch_.kept + offset);
    }
    template <class Compute>
    WARPLOOM_INLINE Floats recall(const Compute& /*again*/) const {
      return kept();
    }
    WARPLOOM_INLINE Words random_bits() const {
      return load_widened(reinterpret_cast<const u16*>(row.scratch_.draws) + offset);
    }
    WARPLOOM_INLINE Floats rounded(Slot slot, Floats value) const {
      const auto round = [&]<class Narrow>(Narrow) {
        typename Narrow::Stored stored[kLanes];
        Narrow::write(stored, value);
        value = Narrow::read(stored);
      };
      if constexpr (sizeof(Stored) != sizeof(float)) {
        round(Element{});
      } else {
        visit_element(static_cast<DType>(row.dtype(slot)), round);
      }
      return value;
    }
  };

  float peek(Slot slot, int column) const {
    return Place{*this, column / kLanes * kLanes, {}}.read(slot)[column % kLanes];
  }

  template <class Visit>
  WARPLOOM_INLINE void for_each(const Visit& visit) const {
    constexpr int kLaneNumbers[kMostLanes] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    Place at{*this, 0, WARPLOOM_ISA::load<Ints>(kLaneNumbers) + block_.columns.begin};
    for (; at.offset < count_; at.offset += kLanes, at.columns += kLanes) {
      if constexpr (needs_whole_row(kOp)) {
        for (const std::byte* start : ahead_)
          __builtin_prefetch(start + at.offset * sizeof(Stored));
      }
      visit(at);
    }
  }
  template <class Visit>
  WARPLOOM_INLINE void for_each_segment(const Visit& visit) const {
    visit(*this);
  }
  template <class Compute>
  WARPLOOM_INLINE void keep(const Compute& compute) const {
    for_each([&](Place& at) { at.kept() = compute(at); });
  }
  template <class Visit>
  WARPLOOM_INLINE void produce(const Visit& visit) {
    aim_outputs();
    for_each(visit);
    flush_outputs();
  }

  template <class... Values>
  static WARPLOOM_INLINE Totals<sizeof...(Values)> sum(Values... values) {
    return {{across_lanes(values, [](Floats a, Floats b) { return a + b; })...}};
  }
  static WARPLOOM_INLINE float max(Floats values) {
    return across_lanes(values, [](Floats a, Floats b) { return maximum(a, b); });
  }

 private:
  template <int kRun = kLanes / 2, class Combine>
  static WARPLOOM_INLINE float across_lanes(Floats values, const Combine& combine) {
    values = combine(values, shuffle(values, values, [](int lane) { return lane ^ kRun; }));
    if constexpr (kRun > 1) return across_lanes<kRun / 2>(values, combine);
    return values[0];
  }
};

}  // namespace warploom::cpu::WARPLOOM_ISA
