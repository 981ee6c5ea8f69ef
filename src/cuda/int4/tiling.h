#pragma once

#include "cuda/kernels/int4/params.h"
#include "cuda/runtime/queue.h"

namespace warploom::cuda {

enum class Int4Kernel : u8 { kHopper, kMma, kFloat32 };

/// The names are those of kernels/int4/strip.cuh.
struct Int4Tiling {
  Int4Kernel kernel = Int4Kernel::kMma;
  int rows = 0, strips = 0, teams = 1;
  int resident = 1;  ///< Blocks on one multiprocessor.
  int stages = 0, shared_bytes = 0;
  int splits = 1;

  int threads() const;
  int row_tiles(const int4::Linear& call) const { return ceil_div(call.rows, rows); }
  int output_tiles(const int4::Linear& call) const {
    return ceil_div(call.weight.outputs, strips * int4::kStripOutputs);
  }
  i64 tiles(const int4::Linear& call) const { return i64{row_tiles(call)} * output_tiles(call); }
  int steps(const int4::Linear& call) const { return ceil_div(call.weight.panel_blocks(), teams); }
};

Int4Tiling choose_int4_tiling(const Gpu& gpu, const Settings& settings, const int4::Linear& call);

}  // namespace warploom::cuda
