#pragma once

#include <cstdint>

#include "cuda/attention/kernel.h"
#include "cuda/runtime/queue.h"

namespace warploom::cuda::hopper {

/// What a key tile does about dQ.
enum class QueryGrad : std::uint8_t { kNone, kSummed, kStored };

/// How a Hopper kernel spends its SM: see kernels/attention/hopper/pipeline.cuh.
struct Tiles {
  Side side = Side::kQueries;  ///< Whose tile a block holds.
  int groups = 2;
  int query_rows = 0, key_rows = 0;
  int value_columns = 0;
  int query_stages = 2, key_stages = 2, value_stages = 2, out_grad_stages = 0;
  int bias_stages = 0;   ///< With none, a bias is read from global memory.
  int kernel_bytes = 0;  ///< Of the shared memory that the kernel adds to the pipeline's.
  int producer_registers = 0;
  bool page_boxes = false;  ///< TMA loads paged keys; otherwise they are gathered.
  QueryGrad query_grad = QueryGrad::kNone;

  int held_rows() const { return side == Side::kQueries ? query_rows : key_rows; }
  int shared_bytes(int head_size) const;
};

/// Past this head size, a warpgroup has registers for dK or dV but not both.
constexpr int kMaxNarrowHead = 128;
constexpr int kMaxAccumulatorColumns = 256;

bool is_wide(const AttentionProblem& problem);

/// Whether TMA can bring the bias, after a copy if need be.
bool bias_comes_in_tiles(const AttentionProblem& problem);

Tiles forward_tiles(const Gpu& gpu, const AttentionProblem& problem, bool pages_hold_boxes);
Tiles key_gradient_tiles(const Gpu& gpu, const AttentionProblem& problem);
Tiles query_gradient_tiles(const Gpu& gpu, const AttentionProblem& problem);

}  // namespace warploom::cuda::hopper
