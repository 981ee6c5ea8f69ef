#pragma once

// How an mma.sync attention kernel cuts up its work, and the shared memory that follows from that.
// The host chooses a Tiling by its size, and the kernel finds its matrices by the same arithmetic.

#include "cuda/kernels/attention/params.h"
#include "cuda/kernels/tile/matrix_layout.h"

namespace warploom {

/// What a kernel computes. Those that compute dK and dV own keys, and the others queries.
enum class Role { kOutput, kQueryGrad, kKeyGrads, kAllGrads, kBiasGrad };

/// Where a warp finds its own rows for each product.
enum class Residence { kShared, kRegisters, kGlobal };

/// A block owns rows of one side, and walks the other side in steps.
struct Tiling {
  int own_rows = 0, step_rows = 0;
  int row_warps = 0;  ///< Warps that divide the own rows.
  /// Warps that have the same rows. They divide the columns, first of the scores and then of the
  /// results, and trade scores through shared memory in between.
  int column_warps = 1;
  int slices = 1;  ///< Blocks that divide the results' columns, each computing all the scores.
  int stages = 1;  ///< Steps that shared memory holds.
  Residence residence = Residence::kShared;
  int blocks = 1;  ///< That one multiprocessor's registers must hold.

  WARPLOOM_INLINE constexpr int warps() const { return row_warps * column_warps; }
  /// The columns that one warp computes, of a result with `size` of them.
  WARPLOOM_INLINE constexpr int share_of(int size) const {
    return round_up(ceil_div(size, column_warps * slices), 8);
  }
  /// A row of `size` numbers in shared memory: whole shares, and whole blocks of a product.
  WARPLOOM_INLINE constexpr int padded(int size) const {
    return round_up(share_of(size) * column_warps * slices, 16);
  }
};

struct RowSizes {
  int head, value;
  int pieces;  ///< Of each number: see OperandFormat.
};

/// A block's shared memory, in order, as byte offsets. "Heads" are rows of q or k, and "values"
/// rows of v or of out's gradient.
struct SharedPlan {
  int head_columns, value_columns;
  int own_heads = 0, own_values;
  int step_heads, step_values, stage_bytes;  ///< The first stage, and how far it is to the next.
  int score_grads, weights;
  int floats;  ///< Each stage's statistics, or the sums of the bias's gradient.
  int bytes;

  WARPLOOM_INLINE constexpr SharedPlan(Role role, const Tiling& tiling, const RowSizes& sizes) {
    const bool forward = role == Role::kOutput;
    const bool owns_keys = role == Role::kKeyGrads || role == Role::kAllGrads;
    const bool trades = tiling.column_warps > 1;
    const int own = tiling.residence == Residence::kGlobal ? 0 : tiling.own_rows;
    const auto matrix = [&](int rows, int columns) {
      return MatrixLayout{rows, columns, sizes.pieces}.bytes();
    };
    const int scores = matrix(tiling.own_rows, tiling.step_rows);

    head_columns = forward ? round_up(sizes.head, 16) : tiling.padded(sizes.head);
    value_columns = forward ? tiling.share_of(sizes.value) : tiling.padded(sizes.value);
    own_values = own_heads + matrix(own, head_columns);
    step_heads = own_values + (forward ? 0 : matrix(own, value_columns));
    step_values = step_heads + matrix(tiling.step_rows, head_columns);
    stage_bytes = step_values + matrix(tiling.step_rows, value_columns) - step_heads;
    score_grads = step_heads + tiling.stages * stage_bytes;
    weights = score_grads + (trades || role == Role::kAllGrads ? scores : 0);
    floats = weights + (trades && owns_keys ? scores : 0);
    const int float_rows = owns_keys                 ? tiling.stages * kStatistics
                           : role == Role::kBiasGrad ? tiling.own_rows
                                                     : 0;
    bytes = floats + float_rows * tiling.step_rows * static_cast<int>(sizeof(float));
  }
};

}  // namespace warploom
