#pragma once

#include "core/portable/int4.h"
#include "core/portable/tensor_map.h"

namespace warploom::int4 {

/// A warp has a strip of so many outputs, and each of its threads four neighbours among them.
constexpr int kStripOutputs = 32, kThreadOutputs = 4;
constexpr int kStrips = 8;  ///< In a tile of the tensor cores.
/// Blocks lie in shared memory in lines, each a strip's share of one row.
constexpr int kLineBytes = kStripOutputs * sizeof(u32), kRowLines = kBlockOutputs / kStripOutputs;
/// Of the kernels that have no tile: a thread for each four words of a block's codes.
constexpr int kPlainThreads = kCodeRows * kBlockOutputs / kThreadOutputs;

/// On Hopper. Only a whole warpgroup can lend its registers, which the tallest tile needs.
WARPLOOM_INLINE constexpr int producer_threads(int tile_rows) { return tile_rows > 64 ? 128 : 32; }

struct Params {
  TensorMap x_map, weight_map;  ///< Only for Hopper's kernel.
  Linear linear;
  /// A ticket is one of the `splits` runs of a tile's blocks along the inputs.
  int row_tiles, output_tiles, splits, tickets;
  float* partials;   ///< [splits, rows, panels * 64], or null if there is one run.
  bool aligned_out;  ///< Whether a thread's outputs can be stored at once.
};

}  // namespace warploom::int4
