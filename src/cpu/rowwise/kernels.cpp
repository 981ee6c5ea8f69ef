// Compiled once for each instruction set.

#include "cpu/rowwise/kernels.h"

#include "core/portable/rowwise/ops.h"
#include "cpu/instruction_set.h"
#include "cpu/rowwise/row.h"

namespace warploom::cpu {
namespace WARPLOOM_ISA {
namespace {

using RowFunction = void (*)(HostRow& row);

template <RowOp kOp, Activation kActivation>
[[gnu::flatten]] void run_row(HostRow& row) {
  run_row_op<kOp, kActivation>(row);
}

template <int kOp = 0, int kActivation = 0>
RowFunction function_for(const RowVariant& variant) {
  constexpr auto kThisOp = static_cast<RowOp>(kOp);
  constexpr auto kThisActivation = static_cast<Activation>(kActivation);
  if constexpr (kActivation == 0 && kOp + 1 < kRowOps) {
    if (variant.op != kThisOp) return function_for<kOp + 1>(variant);
  }
  if constexpr (has_activation(kThisOp) && kThisActivation != Activation::kSilu) {
    if (variant.activation != kThisActivation) return function_for<kOp, kActivation + 1>(variant);
  }
  return run_row<kThisOp, kThisActivation>;
}

/// Sums over rows are float32 for this many, and float64 beyond.
constexpr int kRowsPerFloatSum = 16;

void run(const RowProblem& problem, const RowBlock& block, const RowScratch& scratch) {
  const RowFunction function = function_for(problem.variant);
  const int columns = block.columns.size();
  const auto for_each_sum = [&](const auto& visit) {
    for (int sum = 0; sum < kRowSums; ++sum) {
      if (block.sums[sum] != nullptr) visit(block.sums[sum], scratch.slots[kWeightGrad + sum]);
    }
  };
  HostRow row(problem, block, scratch);
  for (int first = block.rows.begin; first < block.rows.end; first += kRowsPerFloatSum) {
    for_each_sum([&](double*, float* recent) {
      std::memset(recent, 0, round_up(columns, kLanes) * sizeof(float));
    });
    for (int i = first; i < lesser(first + kRowsPerFloatSum, block.rows.end); ++i) {
      row.move_to(i);
      function(row);
    }
    for_each_sum([&](double* total, const float* recent) {
      for (int column = 0; column < columns; ++column) total[column] += recent[column];
    });
  }
}

void write_sums(const RowProblem& problem, Slot slot, const float* sums) {
  const RowOperand& operand = problem.operands[slot];
  Stretch{operand, static_cast<std::byte*>(operand.data), problem.width}.write(sums);
}

constexpr RowKernels kKernels{.run = run, .write_sums = write_sums};

}  // namespace
}  // namespace WARPLOOM_ISA

template <>
const RowKernels& compiled_for<RowKernels, WARPLOOM_INSTRUCTION_SET>() {
  return WARPLOOM_ISA::kKernels;
}

}  // namespace warploom::cpu
