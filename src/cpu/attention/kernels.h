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

/// What a block borrows.
struct Scratch {
  Arena of_thread;
  Arena of_unit;  ///< Sums that the blocks of a chain add to in turn.
};

/// One direction of attention, for one instruction set.
template <class Call>
struct Pass {
  std::size_t (*thread_bytes)(const AttentionProblem& problem, int panels);
  std::size_t (*unit_bytes)(const AttentionProblem& problem, int keys);
  void (*run)(const Call& call, const Block& block, Scratch scratch, Turn& turn);
};

struct AttentionKernels {
  Pass<ForwardCall> forward;
  Pass<BackwardCall> backward;
};

}  // namespace warploom::cpu
