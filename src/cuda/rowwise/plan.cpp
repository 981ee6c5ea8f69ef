#include "cuda/rowwise/plan.h"

#include <algorithm>
#include <bit>
#include <cstdint>

namespace warploom::cuda {
namespace {

constexpr int kPieceBytes = 16, kWarp = 32, kRegisterBytes = 4, kRegisterFile = 65536;
constexpr int kMostResidentThreads = 1536, kMostResidentBlocks = 16;  // As on sm_86.
constexpr int kSmallestTeam = 4, kSmallBlock = 128, kLargestBlock = 512, kLargestCluster = 8;

/// What a thread has in flight for a strip, what it prefers to hold of a whole row, and the most
/// it will. At that it spills a little, which is still much faster than a cluster's barriers.
constexpr int kStripBytes = 64, kUsualBytes = 128, kMostBytes = 448;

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

int usual_pieces(const RowPlan& plan) { return plan.lanes == 1 ? 16 : 4; }

int pieces_within(int bytes, int piece_bytes, int least, int most) {
  return clamped<int>(std::bit_floor<u32>(bytes / std::max(piece_bytes, 1)), least, most);
}

void share_whole_rows(RowPlan& plan, const RowProblem& problem, int piece_bytes, bool clusters) {
  const int in_row = problem.width / plan.lanes;
  const int preferred = pieces_within(kUsualBytes, piece_bytes, 2, usual_pieces(plan));
  const int most = pieces_within(kMostBytes, piece_bytes, 2, 2 * usual_pieces(plan));
  plan.team = team_for(in_row, preferred);
  // Smaller blocks wait less at their barriers, and more of them fit.
  if (plan.team == kLargestBlock && 2 * preferred * piece_bytes <= kUsualBytes) plan.team /= 2;
  if (plan.team > kLargestBlock) plan.team = std::max(team_for(in_row, most), kLargestBlock);
  plan.cluster = std::max(plan.team / kLargestBlock, 1);
  // Cross-entropy makes one pass, so it gains nothing from holding a long row.
  plan.streams = problem.variant.op == RowOp::kCrossEntropy
                     ? in_row > kLargestBlock * preferred
                     : plan.cluster > (clusters ? kLargestCluster : 1);
  if (plan.streams) plan.team = kLargestBlock, plan.cluster = 1;
  plan.pieces = plan.streams ? preferred : ceil_div(in_row, plan.team);
  plan.threads = plan.team <= kWarp ? kSmallBlock : plan.team / plan.cluster;
}

void share_strips(RowPlan& plan, int in_row, int preferred) {
  plan.team = std::min(team_for(in_row, preferred), kSmallBlock);
  plan.pieces = std::min(preferred, ceil_div(in_row, plan.team));
  plan.threads = kSmallBlock;
}

}  // namespace

RowPlan plan_rows(const RowProblem& problem, const Queue& queue) {
  const RowOperand* operands = problem.operands;
  RowPlan plan{};
  plan.adjacent = std::all_of(operands, operands + kWeightGrad, [](const RowOperand& operand) {
    return !operand.present() || operand.step == 1;
  });
  const bool has_float32 = operands[operands[kX].present() ? kX : kGrad].dtype == 0;
  const int widest = kPieceBytes / (has_float32 ? 4 : 2);
  plan.lanes = plan.adjacent && moves_in_pieces(problem, widest) ? widest : 1;
  const Footprint footprint(problem, plan.lanes);
  const int piece_bytes = footprint.total() * plan.lanes;
  int other_registers = plan.lanes == 1 ? 48 : 32;

  if (needs_whole_row(problem.variant.op)) {
    // Forcing the mma back end shows what GPUs without clusters do.
    const bool clusters =
        queue.gpu().architecture >= 90 && queue.context().settings.gpu_backend != GpuBackend::kMma;
    share_whole_rows(plan, problem, piece_bytes, clusters);
    // Where teams do not loop over rows, or do not meet, prefetching only costs time.
    plan.prefetches = footprint.sums > 0 && !plan.streams;
  } else {
    int most = usual_pieces(plan);
    // Only more resident threads hide the wait for an index, which comes before every load.
    if (problem.index.entries != nullptr && plan.lanes > 1) most = 2, other_registers = 16;
    share_strips(plan, problem.width / plan.lanes,
                 pieces_within(kStripBytes, footprint.loaded * plan.lanes, 1, most));
  }
  // Rows of single elements are slower anyway, and not worth a kernel for each count.
  if (plan.lanes == 1) plan.pieces = static_cast<int>(std::bit_ceil<u32>(plan.pieces));

  const int registers = round_up(plan.pieces * piece_bytes / kRegisterBytes + other_registers, 8);
  const int resident_threads = std::min(kRegisterFile / registers, kMostResidentThreads);
  plan.resident_blocks = clamped(resident_threads / plan.threads, 1, kMostResidentBlocks);
  return plan;
}

}  // namespace warploom::cuda
