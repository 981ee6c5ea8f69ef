#pragma once

#include "warploom/tensor.h"

namespace warploom::cpu {

/// Plain functions over the vector layer of one instruction set. They stand between it and
/// GoogleTest, whose inline code must not be compiled for a set that the host may lack.
struct SimdProbes {
  /// Every count is a multiple of this.
  static constexpr int kStep = 16;
  using Function = void (*)(const float* x, float* y, int count);

  struct Product {
    DType dtype;  ///< Of a [rows, depth] and b [depth, columns], which are row-major.
    void *a, *b;
    float* c;  ///< [rows, columns]
    int rows, columns, depth;
    const float* factors;  ///< For the old columns of c, kStep-padded. Null overwrites c.
  };

  struct Codes {
    DType dtype;
    void *row, *scales;
    int bytes, step, groups;
  };

  int lanes;
  Function exp2, exp2_for_halves, log, tanh;
  /// Of a square of `lanes` rows.
  void (*transpose)(const float* square, float* transposed);
  void (*row_sums)(const float* square, float* sums);
  /// Through one row, whose elements lie `step` apart, of any length.
  void (*widen)(DType dtype, void* row, int step, float* values, int count);
  void (*narrow)(DType dtype, void* row, int step, float* values, int count);
  /// Writes up to kStep more values.
  void (*dequantize)(const Codes& codes, float* values);
  /// Packs, multiplies and unpacks. No extent may exceed kLargest.
  static constexpr int kLargest = 96;
  void (*multiply)(const Product& product);
};

}  // namespace warploom::cpu
