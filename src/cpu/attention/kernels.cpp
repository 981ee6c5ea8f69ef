// Compiled once for each instruction set.

#include "cpu/attention/kernels.h"

#include "cpu/attention/backward.h"
#include "cpu/attention/direct_products.h"
#include "cpu/attention/forward.h"
#include "cpu/attention/packed_products.h"
#include "cpu/instruction_set.h"

namespace warploom::cpu {
namespace WARPLOOM_ISA {
namespace {

/// Calls `visit` with the format in which the problem's products are taken.
template <class Visit>
auto visit_format(const AttentionProblem& problem, const Visit& visit) {
  return problem.q.dtype == DType::kBFloat16 ? visit(BFloat16Format{}) : visit(Float32Format{});
}

template <class Layout>
std::size_t measure(const AttentionProblem& problem, int count) {
  Arena arena;
  const Layout layout(problem, count, arena);
  return arena.used();
}

std::size_t forward_bytes(const AttentionProblem& problem, int panels) {
  return visit_format(problem, [&]<class Format>(Format) {
    return greater(measure<Forward<PackedProducts<Format>>>(problem, panels),
                   measure<Forward<DirectProducts>>(problem, 1));
  });
}

void forward(const ForwardCall& call, const Block& block, std::byte* scratch) {
  Arena arena(scratch);
  if (block.direct) return Forward<DirectProducts>(call.problem, 1, arena).run(call, block);
  visit_format(call.problem, [&]<class Format>(Format) {
    Forward<PackedProducts<Format>>(call.problem, block.panels, arena).run(call, block);
  });
}

std::size_t backward_bytes(const AttentionProblem& problem, int panels) {
  return visit_format(
      problem, [&]<class Format>(Format) { return measure<Backward<Format>>(problem, panels); });
}

void backward(const BackwardCall& call, const Block& block, BackwardScratch scratch, Turn& turn) {
  Arena of_thread(scratch.of_thread), of_unit(scratch.of_unit);
  const KeySums sums(call.problem, call.most_keys, of_unit);
  visit_format(call.problem, [&]<class Format>(Format) {
    Backward<Format>(call.problem, block.panels, of_thread).run(call, block, sums, turn);
  });
}

constexpr AttentionKernels kKernels{.forward_bytes = forward_bytes,
                                    .forward = forward,
                                    .backward_bytes = backward_bytes,
                                    .unit_bytes = measure<KeySums>,
                                    .backward = backward};

}  // namespace
}  // namespace WARPLOOM_ISA

template <>
const AttentionKernels& compiled_for<AttentionKernels, WARPLOOM_INSTRUCTION_SET>() {
  return WARPLOOM_ISA::kKernels;
}

}  // namespace warploom::cpu
