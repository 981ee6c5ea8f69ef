#pragma once

#include "cpu/arena.h"
#include "cpu/attention/block.h"
#include "cpu/attention/turn.h"

namespace warploom::cpu {

struct ForwardCall {
  const AttentionProblem& problem;
  const AttentionResult& result;
};

struct BackwardCall {
  const AttentionProblem& problem;
  const AttentionResult& result;
  /// With float32 sums in place of the bias's gradient, and of k's and v's if keys may be shared.
  const AttentionGradients& gradients;
  int most_keys;
  /// Laid out like the LSE: what each row adds to its sink's gradient. Null if that is not wanted.
  float* sink_terms;
};

/// What a backward block borrows.
struct BackwardScratch {
  Arena of_thread;
  Arena of_unit;  ///< The sums for the keys' gradients, common to a unit's blocks.
};

/// The kernels of one instruction set. Each runs one block.
struct AttentionKernels {
  std::size_t (*forward_bytes)(const AttentionProblem& problem, int panels);
  void (*forward)(const ForwardCall& call, const Block& block, Arena scratch);

  std::size_t (*backward_bytes)(const AttentionProblem& problem, int panels);
  std::size_t (*unit_bytes)(const AttentionProblem& problem, int keys);
  void (*backward)(const BackwardCall& call, const Block& block, BackwardScratch scratch,
                   Turn& turn);
};

}  // namespace warploom::cpu
