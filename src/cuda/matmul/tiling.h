#pragma once

#include "cuda/kernels/matmul/params.h"
#include "cuda/matmul/product.h"

namespace warploom::cuda {

struct ProductTiling {
  int width = 0, stages = 0, parked_boxes = 0, shared_bytes = 0;
  matmul::Axis rows{}, columns{}, depth{};
  std::int64_t tiles_per_matrix = 0, clusters = 0;
  std::int64_t halved_tiles = 0;  ///< Those of the last wave, if two clusters can share each.
  /// The expected share of the main loop's best rate, given padding and a last, partial wave. What
  /// symmetry saves counts as done, so it can exceed 1.
  double efficiency = 0;
};

/// The tile width that is expected to finish first.
ProductTiling choose_tiling(const Gpu& gpu, const Product& product);

}  // namespace warploom::cuda
