#include "cpu/attention.h"

#include <algorithm>
#include <limits>
#include <numeric>

#include "core/check.h"
#include "cpu/attention/kernels.h"
#include "cpu/attention/schedule.h"
#include "cpu/float_sums.h"
#include "cpu/instruction_set.h"
#include "cpu/threads.h"
#include "cpu/workspace.h"

namespace warploom::cpu {
namespace {

/// The choices that both passes make from shapes and settings alone.
struct Setup {
  using Measure = decltype(&AttentionKernels::forward_bytes);

  Setup(const AttentionProblem& problem, const Context& context, Measure bytes)
      : set(choose_instruction_set(context.settings)),
        kernels(compiled_for<AttentionKernels>(set)),
        threads(thread_count(context)),
        block_panels(panels_per_block(
            problem, (kernels.*bytes)(problem, 3) - (kernels.*bytes)(problem, 2), threads)),
        thread_bytes((kernels.*bytes)(problem, block_panels)) {}

  std::string describe(const char* kernel, const AttentionProblem& problem) const {
    const bool dots = set == InstructionSet::kAvx512Bf16 && problem.q.dtype == DType::kBFloat16;
    return concat(kernel, ": ", block_panels, " x ", kPanelRows, " rows by ", kTileKeys, " keys, ",
                  dots ? "bfloat16" : "float32", " products, ", threads,
                  threads == 1 ? " thread" : " threads");
  }

  InstructionSet set;
  const AttentionKernels& kernels;
  int threads, block_panels;
  std::size_t thread_bytes;
};

void zero_rows(const TensorView& tensor, const std::vector<Span>& spans) {
  if (tensor.elements() == 0) return;
  for (const Span span : spans) {
    TensorView part = tensor;
    const i64 offset = span.batch * tensor.strides[0] + span.start * tensor.strides[1];
    part.data = tensor.as<std::byte>() + offset * size_of(tensor.dtype);
    part.shape[0] = 1;
    part.shape[1] = span.length;
    fill_with_zeros(part);
  }
}

std::vector<Span> uncovered_queries(const AttentionProblem& problem) {
  return uncovered_rows(problem.parts.queries, problem.parts.sequences,
                        static_cast<int>(problem.q.shape[0]));
}

void write_uncovered(const AttentionProblem& problem, const AttentionResult& result) {
  const std::vector<Span> spans = uncovered_queries(problem);
  zero_rows(result.out, spans);
  const auto fill = [&](const TensorView& statistic, float value) {
    for (const Span span : spans) {
      for (int head = 0; statistic && head < problem.parts.heads; ++head) {
        std::fill_n(statistic.as<float>() + problem.parts.lse_origin(span, head), span.length,
                    value);
      }
    }
  };
  fill(result.lse, -std::numeric_limits<float>::infinity());
  fill(result.lse_residual, 0);
}

void write_uncovered(const AttentionProblem& problem, const AttentionGradients& gradients) {
  zero_rows(gradients.q, uncovered_queries(problem));
  if (problem.may_share_keys()) return;
  const std::vector<Span> spans = uncovered_rows(problem.parts.keys, problem.parts.sequences,
                                                 static_cast<int>(problem.k.shape[0]));
  zero_rows(gradients.k, spans);
  zero_rows(gradients.v, spans);
}

Sharing find_sharing(const AttentionProblem& problem, const AttentionGradients& gradients) {
  const TensorView& d_bias = gradients.bias;
  return {.across_sequences = problem.may_share_keys() || (d_bias && d_bias.shape[0] == 1),
          .across_heads = d_bias && d_bias.shape[1] == 1};
}

Setup set_up_backward(const AttentionProblem& problem, const AttentionGradients& gradients,
                      const Context& context) {
  Setup setup(problem, context, &AttentionKernels::backward_bytes);
  // Tiles of keys share this gradient, so their order must not vary with the size of blocks.
  if (gradients.bias && gradients.bias.shape[3] == 1) setup.block_panels = 1;
  return setup;
}

/// The backward pass's workspace.
struct BackwardMemory {
  BackwardMemory(const AttentionProblem& problem, const AttentionGradients& gradients,
                 const Setup& setup, int most_keys, Arena arena)
      : unit_bytes(setup.kernels.unit_bytes(problem, most_keys)),
        d_k(problem.may_share_keys() ? gradients.k : TensorView{}, arena),
        d_v(problem.may_share_keys() ? gradients.v : TensorView{}, arena),
        d_bias(gradients.bias, arena) {
    const i64 chains = count_chains(problem.parts, find_sharing(problem, gradients));
    const auto& shape = problem.q.shape;
    of_threads = arena.take<std::byte>(setup.thread_bytes * setup.threads);
    of_slots = arena.take<std::byte>(unit_bytes * std::min<i64>(chains, setup.threads));
    if (gradients.sinks) sink_terms = arena.take<float>(shape[0] * shape[1] * shape[2]);
    bytes = arena.used();
  }

  std::size_t unit_bytes;
  FloatSums d_k, d_v, d_bias;
  std::byte *of_threads, *of_slots;
  float* sink_terms = nullptr;
  std::size_t bytes;
};

void sum_sink_terms(const AttentionParts& parts, const float* terms, float* d_sinks) {
  for (int head = 0; head < parts.heads; ++head) {
    double sum = 0;
    for (int sequence = 0; sequence < parts.sequences; ++sequence) {
      const Span span = parts.queries[sequence];
      const float* first = terms + parts.lse_origin(span, head);
      sum = std::accumulate(first, first + span.length, sum);
    }
    d_sinks[head] = static_cast<float>(sum);
  }
}

}  // namespace

void attention_forward(const AttentionProblem& problem, const AttentionResult& result,
                       const Context& context) {
  const Setup setup(problem, context, &AttentionKernels::forward_bytes);
  const Plan plan = plan_forward(problem.parts, setup.block_panels,
                                 most_direct_queries(problem, result), setup.threads);
  const Workspace workspace(context, setup.thread_bytes * setup.threads);
  auto* const of_threads = workspace.arena().take<std::byte>(setup.thread_bytes * setup.threads);

  write_uncovered(problem, result);
  run_blocks(plan, setup.threads, [&](const Task& task) {
    setup.kernels.forward({problem, result}, task.block,
                          Arena(of_threads + task.thread * setup.thread_bytes));
  });
}

void attention_backward(const AttentionProblem& problem, const AttentionResult& result,
                        const AttentionGradients& gradients, const Context& context) {
  const Setup setup = set_up_backward(problem, gradients, context);
  const Plan plan =
      plan_backward(problem.parts, setup.block_panels, find_sharing(problem, gradients));
  const auto lay_out = [&](Arena arena) {
    return BackwardMemory(problem, gradients, setup, plan.most_keys, arena);
  };
  const Workspace workspace(context, lay_out(Arena()).bytes);
  const BackwardMemory memory = lay_out(workspace.arena());

  AttentionGradients targets = gradients;
  targets.bias = memory.d_bias.view();
  if (problem.may_share_keys()) {
    targets.k = memory.d_k.view();
    targets.v = memory.d_v.view();
  }
  const auto sums = {&memory.d_k, &memory.d_v, &memory.d_bias};
  const BackwardCall call{problem, result, targets, plan.most_keys, memory.sink_terms};

  write_uncovered(problem, gradients);
  for (const FloatSums* sum : sums) sum->clear();
  run_blocks(plan, setup.threads, [&](const Task& task) {
    const BackwardScratch scratch{Arena(memory.of_threads + task.thread * setup.thread_bytes),
                                  Arena(memory.of_slots + task.slot * memory.unit_bytes)};
    setup.kernels.backward(call, task.block, scratch, task.turn);
  });
  for (const FloatSums* sum : sums) sum->round_into_target();
  if (gradients.sinks)
    sum_sink_terms(problem.parts, memory.sink_terms, gradients.sinks.as<float>());
}

Explanation explain_attention_forward(const AttentionProblem& problem,
                                      const AttentionResult& result, const Context& context) {
  const Setup setup(problem, context, &AttentionKernels::forward_bytes);
  const SpanTable& queries = problem.parts.queries;
  const int direct_queries = most_direct_queries(problem, result);
  std::vector<std::string> kernels;
  if (queries.rows > direct_queries || direct_queries == 0) {
    kernels.push_back(setup.describe("attention_forward", problem));
  }
  if (direct_queries > 0 && (queries.rows <= direct_queries || !queries.dense())) {
    kernels.push_back(concat("attention_forward_direct: keys and values read in place, for ",
                             "sequences of up to ", direct_queries, " queries"));
  }
  return {.backend = name_of(setup.set),
          .kernels = kernels,
          .copies = {},
          .workspace_bytes = setup.thread_bytes * setup.threads};
}

Explanation explain_attention_backward(const AttentionProblem& problem,
                                       const AttentionGradients& gradients,
                                       const Context& context) {
  const Setup setup = set_up_backward(problem, gradients, context);
  // The call itself reads the lengths, and asks only for what the longest sequence needs.
  const BackwardMemory memory(problem, gradients, setup, problem.parts.keys.rows, Arena());
  return {.backend = name_of(setup.set),
          .kernels = {setup.describe("attention_backward", problem)},
          .copies = {},
          .workspace_bytes = memory.bytes};
}

}  // namespace warploom::cpu
