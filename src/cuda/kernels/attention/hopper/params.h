#pragma once

#include "core/portable/tensor_map.h"
#include "cuda/kernels/attention/params.h"

namespace warploom {

/// Where TMA finds q, k, v or dO. Dense batches have the axes (column, row, head, batch).
///
/// Other sequences must read zeros past their end, since a neighbour's rows may hold NaN, but TMA
/// bounds only whole axes. So their map has the axes (column, row, head, end, wrap). `row` has
/// kRaggedRows entries, and a sequence takes the last of them; `end` has the same stride, and moves
/// those to the sequence's place; `wrap`, at kRaggedRows, takes the excess off again modulo 2^64.
struct TileSource {
  static constexpr int kRaggedRows = 1 << 30;

  TensorMap map;
  int rows_per_batch;  ///< The batch's stride along `end`.
};

/// The rows of a paged cache that one TMA copy brings.
constexpr int kPageBoxRows = 16;

struct HopperParams {
  TileSource q, k, v, out_grad;
  HeadTensor k_pages, v_pages;  ///< In place of k and v, when their rows are gathered.
  TensorMap bias;               ///< (key, query, head, batch)
  AttentionParts parts;
  Schedule schedule;
  Divisor heads_per_kv;

  ForwardOutputs outputs;

  BackwardBuffers buffers;
  HeadTensor q_grad;
  KeyGradTensor k_grad, v_grad;
  WalkSplits splits;
};

}  // namespace warploom
