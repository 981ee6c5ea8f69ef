#include "cuda/attention/mma_tiling.h"

#include <algorithm>
#include <bit>
#include <optional>

#include "core/check.h"
#include "cuda/attention/schedule.h"

namespace warploom::cuda::mma {
namespace {

constexpr int kReservedBytes = 1024;  // By the driver, for each resident block.
constexpr int kWarpsWanted = 8;  // With 255 registers a thread, a multiprocessor holds no more.

using enum Residence;

/// Takes the first of the tilings offered to it that fits.
class Chooser {
 public:
  Chooser(const Queue& queue, const AttentionProblem& problem, Role role)
      : role_(role), gpu_(queue.gpu()) {
    const int float_pieces = queue.context().allow_tf32 ? 2 : 3;
    sizes_ = {problem.head_size(), problem.value_size(),
              problem.q.dtype == DType::kFloat32 ? float_pieces : 1};
    // A cap stands for a smaller GPU, so that its tilings can be tested on this one.
    const int cap = queue.context().settings.shared_memory_cap;
    if (cap > 0 && cap < gpu_.shared_bytes) {
      gpu_.shared_bytes = cap, gpu_.shared_bytes_per_multiprocessor = cap + kReservedBytes;
    }
  }

  const RowSizes& sizes() const { return sizes_; }
  const std::optional<Plan>& chosen() const { return chosen_; }
  int limit() const { return gpu_.shared_bytes; }

  /// It fits if a multiprocessor holds as many blocks as it asks for.
  void offer(const Tiling& tiling) {
    if (chosen_) return;
    const int bytes = SharedPlan(role_, tiling, sizes_).bytes;
    const int room = gpu_.shared_bytes_per_multiprocessor / (bytes + kReservedBytes);
    if (bytes > gpu_.shared_bytes || room < tiling.blocks) return;
    const int blocks = std::min(room, std::max(tiling.blocks, kWarpsWanted / tiling.warps()));
    chosen_ = Plan{role_, sizes_, tiling, bytes, blocks * gpu_.multiprocessors};
  }

 private:
  Role role_;
  Gpu gpu_;
  RowSizes sizes_{};
  std::optional<Plan> chosen_;
};

/// The fewest parts, a power of two, that cut `columns` down to `most`.
int parts_for(int columns, int most) {
  return static_cast<int>(std::bit_ceil(static_cast<unsigned>(ceil_div(columns, most))));
}

/// Slow, but some one of these fits any head size in 99 KB.
void offer_last_resorts(Chooser& chooser, int slices) {
  for (const Residence residence : {kShared, kGlobal}) {
    for (const int step_rows : {32, 16}) {
      chooser.offer({64, step_rows, 4, 1, slices, 1, residence});
    }
  }
  chooser.offer({32, 16, 2, 1, slices, 1, kGlobal});
}

void offer_forward(Chooser& chooser, const AttentionProblem&) {
  const auto [head, value, pieces] = chooser.sizes();
  const int slices = parts_for(value, 256);
  if (value <= (pieces == 1 ? 128 : 64)) {
    for (const int step_rows : {64, 32}) chooser.offer({128, step_rows, 4, 1, 1, 1, kShared, 2});
  }
  for (const int step_rows : {64, 32}) chooser.offer({128, step_rows, 8, 1, slices});
  offer_last_resorts(chooser, slices);
}

void offer_key_grads(Chooser& chooser, bool fused) {
  const auto [head, value, pieces] = chooser.sizes();
  const int shares = parts_for(head + value, 256);
  for (const int step_rows : {64, 32}) {
    for (const int stages : {2, 1}) {
      if (step_rows >= 16 * shares)
        chooser.offer({128 / shares, step_rows, 8 / shares, shares, 1, stages});
    }
  }
  if (!fused) offer_last_resorts(chooser, shares);
}

void offer_query_grad(Chooser& chooser) {
  const int shares = parts_for(chooser.sizes().head, 256);
  for (const int step_rows : {64, 32}) {
    for (const int stages : {2, 1}) {
      chooser.offer({128 / shares, step_rows, 8 / shares, shares, 1, stages});
    }
  }
  offer_last_resorts(chooser, shares);
}

Chooser choose(const Queue& queue, const AttentionProblem& problem, Role role) {
  Chooser chooser(queue, problem, role);
  switch (role) {
    case Role::kOutput:
      offer_forward(chooser, problem);
      break;
    case Role::kQueryGrad:
      offer_query_grad(chooser);
      break;
    case Role::kKeyGrads:
    case Role::kAllGrads:
      offer_key_grads(chooser, role == Role::kAllGrads);
      break;
    case Role::kBiasGrad:
      chooser.offer({64, 64, 4, 1, 1, 1, kShared, 2});
      offer_last_resorts(chooser, 1);
  }
  return chooser;
}

}  // namespace

Plan plan_kernel(const Queue& queue, const AttentionProblem& problem, Role role) {
  const Chooser chooser = choose(queue, problem, role);
  if (const std::optional<Plan>& plan = chooser.chosen()) return *plan;
  fail<Unsupported>("attention: head sizes ", problem.head_size(), " and ", problem.value_size(),
                    " in ", problem.q.dtype, " need more than ", chooser.limit(),
                    " bytes of shared memory; 99 KB serve every size");
}

bool can_fuse_gradients(const Queue& queue, const AttentionProblem& problem) {
  return choose(queue, problem, Role::kAllGrads).chosen().has_value();
}

}  // namespace warploom::cuda::mma
