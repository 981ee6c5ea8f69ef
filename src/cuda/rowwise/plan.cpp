#include "cuda/rowwise/plan.h"

#include <algorithm>
#include <bit>
#include <cstdint>

namespace warploom::cuda {
namespace {

constexpr int kPieceBytes = 16, kWarp = 32, kRegisterBytes = 4;
constexpr int kRegisterFile = 65536;
constexpr int kMostResidentThreads = 1536, kMostResidentBlocks = 16;  // As on sm_86.
constexpr int kSmallestTeam = 4, kLargestBlock = 512, kLargestCluster = 8;
/// Registers that a thread needs besides its part of the row, and the most it may give to that.
constexpr int kWorkingRegisters = 32, kMostRowRegisters = 96;

int size_of_element(const RowOperand& operand) {
  return operand.present() ? size_of(static_cast<DType>(operand.dtype)) : 0;
}

bool moves_in_pieces(const RowProblem& problem, int lanes) {
  const auto is_aligned = [&](const RowOperand& operand) {
    if (!operand.present()) return true;
    i64 offsets = 0;
    for (const i64 stride : operand.strides) offsets |= stride;
    const int bytes = std::min(lanes * size_of_element(operand), kPieceBytes);
    return offsets % lanes == 0 && reinterpret_cast<std::uintptr_t>(operand.data) % bytes == 0;
  };
  return problem.width % lanes == 0 &&
         std::all_of(problem.operands, problem.operands + kWeightGrad, is_aligned);
}

/// Bytes of registers that each column takes.
struct Footprint {
  int loaded = 0, kept = 0, sums = 0;

  Footprint(const RowProblem& problem, int lanes) {
    const RowOperand* operands = problem.operands;
    for (int slot = 0; slot < kRowInputs; ++slot) {
      if (!operands[slot].present()) continue;
      loaded += std::max(size_of_element(operands[slot]), kRegisterBytes / lanes);
    }
    for (int slot = kWeightGrad; slot < kSlots; ++slot) sums += operands[slot].present() ? 4 : 0;
    const RowVariant& variant = problem.variant;
    if (variant.op == RowOp::kAddRows) kept = 4;
    // These two keep a float in place of what they loaded.
    if (variant.op == RowOp::kSoftmax || (variant.op == RowOp::kNorm && operands[kY].present())) {
      kept = std::max(4 - loaded, 0);
    }
  }

  int total() const { return loaded + kept + sums; }
};

int team_for(int pieces_in_row, int pieces_each) {
  const auto needed = static_cast<unsigned>(ceil_div(pieces_in_row, pieces_each));
  return std::max(static_cast<int>(std::bit_ceil(needed)), kSmallestTeam);
}

}  // namespace

RowPlan plan_rows(const RowProblem& problem, const Queue& queue) {
  const RowOperand* operands = problem.operands;
  RowPlan plan{};
  plan.adjacent = std::all_of(operands, operands + kWeightGrad, [](const RowOperand& operand) {
    return !operand.present() || operand.step == 1;
  });
  const int widest = kPieceBytes / size_of_element(operands[operands[kX].present() ? kX : kGrad]);
  plan.lanes = plan.adjacent && moves_in_pieces(problem, widest) ? widest : 1;
  const Footprint footprint(problem, plan.lanes);
  const int in_row = problem.width / plan.lanes, piece_bytes = footprint.total() * plan.lanes;
  const int usual_pieces = plan.lanes == 1 ? 16 : 4;
  const int largest_block = kLargestBlock;

  if (needs_whole_row(problem.variant.op)) {
    const int preferred = clamped(128 / piece_bytes, 2, usual_pieces);
    const int most = std::min(kMostRowRegisters * kRegisterBytes / piece_bytes, 2 * usual_pieces);
    const bool has_clusters =
        queue.gpu().architecture >= 90 && queue.context().settings.gpu_backend != GpuBackend::kMma;
    plan.team = team_for(in_row, preferred);
    if (plan.team > largest_block) plan.team = std::max(team_for(in_row, most), largest_block);
    plan.cluster = std::max(plan.team / largest_block, 1);
    // Cross-entropy makes one pass, so it gains nothing from holding a long row.
    const bool one_pass = problem.variant.op == RowOp::kCrossEntropy;
    plan.streams = plan.cluster > (has_clusters && !one_pass ? kLargestCluster : 1) ||
                   (one_pass && ceil_div(in_row, plan.team) > preferred);
    if (plan.streams) plan.team = largest_block, plan.cluster = 1;
    plan.pieces = plan.streams ? preferred : ceil_div(in_row, plan.team);
    plan.prefetches = footprint.sums > 0 && !plan.streams;
  } else {
    const int preferred = clamped(64 / (footprint.loaded * plan.lanes), 1, usual_pieces);
    plan.team = std::min(team_for(in_row, preferred), 128);
    plan.pieces = std::min(preferred, ceil_div(in_row, plan.team));
  }

  const bool shares_block = plan.team <= kWarp || !needs_whole_row(problem.variant.op);
  plan.threads = shares_block ? std::max(128, plan.team) : plan.team / plan.cluster;
  const int registers = round_up(plan.pieces * piece_bytes / kRegisterBytes + kWorkingRegisters, 8);
  plan.resident_blocks =
      clamped(std::min(kRegisterFile / registers, kMostResidentThreads) / plan.threads, 1,
              kMostResidentBlocks);
  return plan;
}

}  // namespace warploom::cuda
