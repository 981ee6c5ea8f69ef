#pragma once

#include "cuda/rowwise/alignment.h"
#include "cuda/runtime/queue.h"

namespace warploom::cuda {

/// How the row-wise kernel spreads a row over threads.
struct RowPlan : RowAlignment {
  int pieces = 0;           ///< That a thread holds.
  int sure_pieces = 0;      ///< That every thread has of every segment, and need not check.
  int team = 0;             ///< Threads that share a row, or a strip of it.
  int cluster = 1;          ///< Blocks that they come from.
  int segments = 1;         ///< That a row is cut into: its strips, or the steps of a stream.
  int stages = 0;           ///< Rows that a team holds in shared memory, if not one in registers.
  bool streams = false;     ///< Whether each pass reads the row again, since it does not fit.
  bool prefetches = false;  ///< Whether it fetches its next row into L2.
  int threads = 0, shared_bytes = 0, resident_blocks = 0;
};

RowPlan plan_rows(const RowProblem& problem, const Queue& queue);

}  // namespace warploom::cuda
