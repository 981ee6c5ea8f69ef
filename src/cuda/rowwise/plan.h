#pragma once

#include "core/portable/rowwise/problem.h"
#include "cuda/runtime/queue.h"

namespace warploom::cuda {

/// How the row-wise kernel spreads a row over threads.
struct RowPlan {
  bool adjacent;            ///< Whether the elements of every row are.
  int lanes;                ///< Elements of a piece, which a thread moves at once.
  int pieces;               ///< That a thread holds.
  int team;                 ///< Threads that share a row, or a strip of it.
  int cluster = 1;          ///< Blocks that they come from.
  bool streams = false;     ///< Whether each pass reads the row again, since it does not fit.
  bool prefetches = false;  ///< Whether it fetches its next row into L2.
  int threads = 0, resident_blocks = 0;

  int segment() const { return lanes * pieces * team; }
};

RowPlan plan_rows(const RowProblem& problem, const Queue& queue);

}  // namespace warploom::cuda
