#pragma once

#include "cpu/rowwise/kernels.h"
#include "cpu/simd/math.h"
#include "cpu/simd/rows.h"

namespace warploom::cpu::WARPLOOM_ISA {

/// `count` elements of an operand, from `start` on.
struct Stretch {
  const RowOperand& operand;
  std::byte* start;
  int count;

  /// Whether whole vectors of floats can be read and written where they lie.
  bool is_plain() const { return operand.dtype == 0 && operand.step == 1 && count % kLanes == 0; }

  /// Pads the last vector with zeros.
  [[gnu::noinline]] void read(float* floats) const {
    const auto widen = [&]<class Element>(Element) {
      sweep<Element>([&](int at, const auto* whole) { store(floats + at, Element::read(whole)); },
                     [&](int at, const auto& rest) { store(floats + at, rest.read(0, at)); });
    };
    if (operand.dtype == kBoolOperand) return widen(Bool{});
    visit_element(static_cast<DType>(operand.dtype), widen);
  }

  [[gnu::noinline]] void write(const float* floats) const {
    visit_element(static_cast<DType>(operand.dtype), [&]<class Element>(Element) {
      sweep<Element>([&](int at, auto* whole) { Element::write(whole, load(floats + at)); },
                     [&](int at, const auto& rest) { rest.write(0, at, load(floats + at)); });
    });
  }

 private:
  template <class Element, class Whole, class Rest>
  WARPLOOM_INLINE void sweep(const Whole& whole, const Rest& rest) const {
    auto* elements = reinterpret_cast<typename Element::Stored*>(start);
    const int adjacent = operand.step == 1 ? count / kLanes * kLanes : 0;
    for (int at = 0; at < adjacent; at += kLanes) whole(at, elements + at);
    if (adjacent == count) return;
    Rows rows;
    rows.count = 1, rows.width = count, rows.step = operand.step, rows.starts[0] = start;
    const RowAccess<Element> access(rows);
    for (int at = adjacent; at < count; at += kLanes) rest(at, access);
  }
};

/// The `Row` of core/portable/rowwise/ops.h. The ops see only rows of floats in the cache: an
/// operand of any other kind passes through scratch memory, so each op is compiled once.
class HostRow {
 public:
  using Value = Floats;

  struct Math {
    using Value = Floats;
    static constexpr bool kHalfPrecision = false;

    static WARPLOOM_INLINE Floats exp2(Floats x) { return WARPLOOM_ISA::exp2(x); }
    static WARPLOOM_INLINE Floats reciprocal(Floats x) { return 1 / x; }
    static WARPLOOM_INLINE Floats magnitude(Floats x) { return WARPLOOM_ISA::magnitude(x); }
  };
  static WARPLOOM_INLINE float infinity() { return kInfinity; }
  static WARPLOOM_INLINE float log(float x) { return __builtin_logf(x); }
  static WARPLOOM_INLINE float inverse_root(float x) { return 1 / __builtin_sqrtf(x); }
  static WARPLOOM_INLINE Floats maximum(Floats x, Floats peak) {
    return WARPLOOM_ISA::maximum(x, peak);
  }

  /// One vector of the row.
  struct Place {
    const HostRow& row;
    int offset;
    Ints columns;

    WARPLOOM_INLINE Ints column() const { return columns; }
    WARPLOOM_INLINE Floats read(Slot slot) const {
      return WARPLOOM_ISA::load(row.floats_[slot] + offset);
    }
    WARPLOOM_INLINE void write(Slot slot, Floats value) const {
      store(row.floats_[slot] + offset, value);
    }
    WARPLOOM_INLINE void add_to(Slot slot, Floats value) const { write(slot, read(slot) + value); }
    WARPLOOM_INLINE Floats inside(Floats value, float fill) const {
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
      visit_element(static_cast<DType>(row.dtype(slot)), [&]<class Element>(Element) {
        typename Element::Stored stored[kLanes];
        Element::write(stored, value);
        value = Element::read(stored);
      });
      return value;
    }
  };

  HostRow(const RowProblem& problem, const RowBlock& block, const RowScratch& scratch)
      : problem_(problem), block_(block), scratch_(scratch), count_(block.columns.size()) {
    for (int slot = 0; slot < kSlots; ++slot) floats_[slot] = scratch.slots[slot];
    fetch(kWeight);
    fetch(kBias);
  }

  [[gnu::noinline]] void move_to(int number) {
    number_ = number;
    coordinates_ = problem_.locate(number, problem_.axes);
    for (int& outer : outers_) outer = coordinates_.along[0];
    if (!variant().dropout) return;
    const DropoutStream stream(*problem_.seed, 0, 0);
    const int first = block_.columns.begin / kColumnsPerDraw;
    const int count = round_up(count_, kLanes) / kColumnsPerDraw;
    for (int i = 0; i < count; ++i) scratch_.draws[i] = stream.draw(number, first + i);
  }

  const RowProblem& problem() const { return problem_; }
  const RowVariant& variant() const { return problem_.variant; }
  int dtype(Slot slot) const { return problem_.operands[slot].dtype; }
  bool has(Slot slot) const { return problem_.operands[slot].present(); }
  int number() const { return number_; }
  int outer() const { return coordinates_.along[0]; }
  static bool leads() { return true; }

  void redirect(Slot slot, int outer) { outers_[slot] = outer; }
  [[gnu::noinline]] void load(int /*end*/ = 0) {
    for (int slot = 0; slot < kRowInputs; ++slot) fetch(static_cast<Slot>(slot));
  }
  float peek(Slot slot, int column) const { return floats_[slot][column]; }

  template <class Visit>
  WARPLOOM_INLINE void for_each(const Visit& visit) const {
    Place at{*this, 0, {}};
    for (int lane = 0; lane < kLanes; ++lane) at.columns[lane] = block_.columns.begin + lane;
    for (; at.offset < count_; at.offset += kLanes, at.columns += kLanes) visit(at);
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

  Stretch stretch(Slot slot) const {
    const RowOperand& operand = problem_.operands[slot];
    const i64 first = operand.offset(problem_.axes, coordinates_, outers_[slot]) +
                      block_.columns.begin * operand.step;
    const int size = size_of(static_cast<DType>(operand.dtype));
    return {operand, static_cast<std::byte*>(operand.data) + first * size, count_};
  }

  /// Points the slot at its row, and says whether that is scratch memory.
  bool aim(Slot slot, const Stretch& row) {
    floats_[slot] = row.is_plain() ? reinterpret_cast<float*>(row.start) : scratch_.slots[slot];
    return !row.is_plain();
  }

  void fetch(Slot slot) {
    if (!has(slot)) return;
    const Stretch row = stretch(slot);
    if (aim(slot, row)) row.read(floats_[slot]);
  }

  [[gnu::noinline]] void aim_outputs() {
    for (int number = kOut; number < kWeightGrad; ++number) {
      const auto slot = static_cast<Slot>(number);
      if (has(slot)) aim(slot, stretch(slot));
    }
  }

  [[gnu::noinline]] void flush_outputs() const {
    for (int number = kOut; number < kWeightGrad; ++number) {
      const auto slot = static_cast<Slot>(number);
      if (has(slot) && floats_[slot] == scratch_.slots[slot]) stretch(slot).write(floats_[slot]);
    }
  }

  const RowProblem& problem_;
  const RowBlock& block_;
  const RowScratch& scratch_;
  const int count_;
  int number_ = 0;
  RowCoordinates coordinates_{};
  int outers_[kSlots] = {};
  float* floats_[kSlots];
};

}  // namespace warploom::cpu::WARPLOOM_ISA
