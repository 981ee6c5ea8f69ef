#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "cuda/kernels/matmul/params.h"
#include "cuda/runtime/queue.h"
#include "warploom/activation.h"

namespace warploom::cuda {

/// A batch of matrices, with strides in elements. Null data stands for none.
struct Matrix {
  void* data = nullptr;
  std::int64_t rows = 0, columns = 0;
  std::int64_t row_stride = 0, column_stride = 1, batch_stride = 0;

  /// Of the last two axes. A vector is one row.
  static Matrix of(const TensorView& tensor);

  Matrix transposed() const {
    return {data, columns, rows, column_stride, row_stride, batch_stride};
  }
};

/// What becomes of the rounded product. Each is a file in kernels/matmul.
enum class Epilogue : std::uint8_t { kLinear, kGate, kGateGradient };

/// One launch of the main loop: out[m][n] = epilogue(sum over k of a[m][k] b[k][n] + addend).
struct Product {
  DType dtype = DType::kBFloat16;  ///< Of the result.
  matmul::OperandKind kind = matmul::OperandKind::kDense;
  std::int64_t batch = 1;
  std::span<const Matrix> a{}, b{}, out{};  ///< Grids, row by row. A gate has two b for one out.
  int depth_parts = 1;

  Epilogue epilogue = Epilogue::kLinear;
  Activation activation = Activation::kNone;
  bool symmetric = false;  ///< Only the lower triangle is computed.

  // These are for a single out.
  std::array<Matrix, 2> biases{};  ///< One for each b.
  Matrix addend{};                 ///< With this, the sum is scaled too. It excludes biases.
  float product_scale = 1, addend_scale = 1;
  std::array<Matrix, 2> inputs{}, input_gradients{};  ///< Of the activation or the gate.

  // The other kinds of operands take one a, b and out, and the plain epilogue.
  sparse24::Packed sparse_a{};  ///< Then `a` gives only the sizes, and `out` may be column-major.
  Matrix row_bias{};            ///< For a sparse A. It excludes biases.
  const float *row_scales = nullptr, *column_scales = nullptr;  ///< For 8-bit operands.

  int factors() const { return epilogue == Epilogue::kGate ? 2 : 1; }
  int row_parts() const { return static_cast<int>(a.size()) / depth_parts; }
  int column_parts() const { return static_cast<int>(b.size()) / depth_parts / factors(); }
};

/// Whether the main loop takes this GPU, dtype, grid and strides.
bool can_multiply(const Gpu& gpu, const Product& product);

/// Requires can_multiply.
void multiply(Queue& queue, const Product& product);

}  // namespace warploom::cuda
