#pragma once

#include "core/portable/divisor.h"
#include "core/portable/sparse24/layout.h"
#include "core/portable/tensor_map.h"

namespace warploom::matmul {

constexpr int kBoxSize = 64;  ///< Operands move in squares of so many 16-bit elements a side.
constexpr int kClusterBlocks = 2, kBlockRows = 128;
constexpr int kBandRows = kClusterBlocks * kBlockRows;  ///< The height of a cluster's tile.
constexpr int kBlockThreads = 384;
/// The most matrices in the grid of an operand or of the result. All must fit 4 KB of parameters.
constexpr int kMaxGrid = 12;

/// What the tensor cores multiply. kDense and kSparse (a 2:4 A) have the result's 16-bit type.
enum class OperandKind : u8 { kDense, kSparse, kInt8, kFloat8 };

WARPLOOM_INLINE constexpr bool is_eight_bit(OperandKind kind) { return kind >= OperandKind::kInt8; }

/// A step takes one box's row along the depth.
WARPLOOM_INLINE constexpr int step_depth(OperandKind kind) {
  return is_eight_bit(kind) ? 2 * kBoxSize : kBoxSize;
}

/// What joins the product before it is rounded. kScales has a factor for each row and each column,
/// and may have a bias.
enum class Addend : u8 { kNone, kBias, kRowBias, kMatrix, kScales };

/// How many rows of a box of B one block loads for the whole cluster.
WARPLOOM_INLINE constexpr int shared_box_rows(int width) {
  return width / kBoxSize % kClusterBlocks == 0 ? kBoxSize : kBoxSize / kClusterBlocks;
}

/// The tiles of a band that reach the lower triangle of a square result.
WARPLOOM_INLINE constexpr int tiles_up_to_diagonal(int band, int size, int width) {
  return ceil_div(lesser((band + 1) * kBandRows, size), width);
}

/// A batch of matrices in global memory, whose rows start on 16 bytes. Null stands for none.
struct Rows {
  void* data;
  i64 row_stride, batch_stride;
};

/// One axis of a grid of matrices. No tile crosses from one part into the next.
struct Axis {
  int parts, tiles;
  int sizes[kMaxGrid];
};

struct Params {
  TensorMap a[kMaxGrid];  ///< [row part][depth part]
  TensorMap b[kMaxGrid];  ///< [column part][depth part], or one for each of two factors.
  TensorMap addend;
  sparse24::Packed sparse_a;
  Rows out[kMaxGrid];  ///< [row part][column part]
  Axis rows, columns, depth;

  /// One for each tile of the batch. If the last wave would leave half the GPU idle, each of its
  /// tiles has two instead, on which one warpgroup of each block has the tensor cores to itself.
  int tickets, whole_tickets;
  Divisor tiles_per_matrix;
  int bands_per_sweep;  ///< So many bands cross the columns together, and stay in L2.

  const void* biases[2];  ///< One for each factor, or null.
  const float *row_scales, *column_scales;
  float product_scale, addend_scale;
  Rows inputs[2];  ///< The factors or the activation's input, for the backward pass.
  Rows input_gradients[2];
};
static_assert(sizeof(Params) <= 4096);

}  // namespace warploom::matmul
