#pragma once

#include "cpu/rowwise/kernels.h"
#include "cpu/rowwise/stretch.h"

namespace warploom::cpu::WARPLOOM_ISA {

/// Whether an operand's rows are whole vectors of `dtype`, which can be used where they lie.
inline bool is_plain(const RowOperand& operand, DType dtype, int columns) {
  return operand.dtype == static_cast<int>(dtype) && operand.step == 1 && columns % kLanes == 0;
}

/// Finds a block's rows, one after another, as whole vectors of one dtype. Any row that is not
/// plain passes through scratch memory as float32, so no op has code for tails, strides or
/// mixtures.
class RowCursor {
 public:
  /// Unless `dtype` is float32, all rows must be plain.
  RowCursor(const RowProblem& problem, const RowBlock& block, const RowScratch& scratch,
            DType dtype)
      : problem_(problem), block_(block), scratch_(scratch), count_(block.columns.size()) {
    for (int slot = 0; slot < kWeightGrad; ++slot) {
      const RowOperand& operand = problem.operands[slot];
      staged_[slot] = operand.present() && !is_plain(operand, dtype, count_);
      starts_[slot] = reinterpret_cast<std::byte*>(scratch.slots[slot]);
    }
  }

  [[gnu::noinline]] void move_to(int number) {
    number_ = number;
    coordinates_ = problem_.locate(number, problem_.axes);
    for (int& outer : outers_) outer = coordinates_.along[0];
    if (!problem_.variant.dropout) return;
    const DropoutStream stream(*problem_.seed, 0, 0);
    const int first = block_.columns.begin / kColumnsPerDraw;
    const int count = round_up(count_, kLanes) / kColumnsPerDraw;
    for (int i = 0; i < count; ++i) scratch_.draws[i] = stream.draw(number, first + i);
  }

  const RowProblem& problem() const { return problem_; }
  const RowVariant& variant() const { return problem_.variant; }
  int dtype(int slot) const { return problem_.operands[slot].dtype; }
  bool has(int slot) const { return problem_.operands[slot].present(); }
  int number() const { return number_; }
  int outer() const { return coordinates_.along[0]; }
  static bool leads() { return true; }
  void redirect(Slot slot, int outer) { outers_[slot] = outer; }

  [[gnu::noinline]] void load(int /*end*/ = 0) {
    for (int slot = 0; slot < kRowInputs; ++slot) fetch(slot);
    if (!needs_whole_row(variant().op)) return;
    look_ahead(kOut, kOutX, variant().op == RowOp::kCrossEntropy ? 1 : 0);
  }

 protected:
  [[gnu::noinline]] void aim_outputs() {
    for (int slot = kOut; slot < kWeightGrad; ++slot) {
      if (has(slot) && !staged_[slot]) starts_[slot] = stretch(slot).start;
    }
    if (needs_whole_row(variant().op)) look_ahead(has(kGrad) ? kGrad : kY, kX, 1);
  }

  [[gnu::noinline]] void flush_outputs() const {
    for (int slot = kOut; slot < kWeightGrad; ++slot) {
      if (staged_[slot]) stretch(slot).write(scratch_.slots[slot]);
    }
  }

  const RowProblem& problem_;
  const RowBlock& block_;
  const RowScratch& scratch_;
  const int count_;
  std::byte* starts_[kWeightGrad];
  /// Rows to prefetch, since an op of several passes would leave memory idle in most of them: this
  /// row's outputs while it reads, and the next one's inputs while it writes.
  const std::byte* ahead_[2] = {};

 private:
  Stretch stretch(int slot, int rows_on = 0) const {
    const RowOperand& operand = problem_.operands[slot];
    const i64 first = operand.offset(problem_.axes, coordinates_, outers_[slot]) +
                      rows_on * operand.strides[problem_.axes - 1] +
                      block_.columns.begin * operand.step;
    return {operand, first, count_};
  }

  void fetch(int slot) {
    if (staged_[slot]) return stretch(slot).read(scratch_.slots[slot]);
    if (has(slot)) starts_[slot] = stretch(slot).start;
  }

  void look_ahead(Slot first, Slot second, int rows_on) {
    if (!has(first)) first = has(second) ? second : kX;
    ahead_[0] = stretch(first, rows_on).start;
    ahead_[1] = has(second) ? stretch(second, rows_on).start : ahead_[0];
  }

  bool staged_[kWeightGrad];
  int number_ = 0;
  RowCoordinates coordinates_{};
  int outers_[kSlots] = {};
};

}  // namespace warploom::cpu::WARPLOOM_ISA
