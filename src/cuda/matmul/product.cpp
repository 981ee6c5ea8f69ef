#include "cuda/matmul/product.h"

#include <algorithm>

#include "cuda/matmul/tiling.h"

namespace warploom::cuda {
namespace {

using namespace matmul;

constexpr int kHopper = 90;
constexpr int kElementBytes = 2, kAlignedElements = 8;
/// Keeps the sum of an axis's parts, and so every coordinate, in an int.
constexpr std::int64_t kMaxSize = 1 << 27;
constexpr std::int64_t kMaxTiles = 1 << 30;
constexpr int kBandsPerSweep = 8;

bool is_aligned(const void* data) {
  return reinterpret_cast<std::uintptr_t>(data) % (kAlignedElements * kElementBytes) == 0;
}

bool has_aligned_rows(const Matrix& matrix) {
  return is_aligned(matrix.data) && matrix.column_stride == 1 && matrix.row_stride > 0 &&
         (matrix.row_stride | matrix.batch_stride) % kAlignedElements == 0;
}

/// An operand's first matrix decides for its whole grid.
bool is_transposed(std::span<const Matrix> grid) { return !has_aligned_rows(grid.front()); }

Matrix as_stored(const Matrix& matrix, bool transposed) {
  return transposed ? matrix.transposed() : matrix;
}

bool can_load(std::span<const Matrix> grid) {
  return std::ranges::all_of(grid, [&](const Matrix& matrix) {
    return lesser(matrix.rows, matrix.columns) > 0 &&
           greater(matrix.rows, matrix.columns) <= kMaxSize &&
           has_aligned_rows(as_stored(matrix, is_transposed(grid)));
  });
}

bool suits_epilogue(const Matrix& matrix) {
  return matrix.data == nullptr || has_aligned_rows(matrix);
}

Rows rows_of(const Matrix& matrix) { return {matrix.data, matrix.row_stride, matrix.batch_stride}; }

Addend addend_of(const Product& product) {
  if (product.addend.data != nullptr) return Addend::kMatrix;
  const bool biased = product.biases[0].data != nullptr || product.biases[1].data != nullptr;
  return biased ? Addend::kBias : Addend::kNone;
}

Kernel kernel_of(Epilogue epilogue) {
  switch (epilogue) {
    case Epilogue::kGate:
      return {"cuda/kernels/matmul/gate.cuh", "matmul_gate"};
    case Epilogue::kGateGradient:
      return {"cuda/kernels/matmul/gate_gradient.cuh", "matmul_gate_gradient"};
    default:
      return {"cuda/kernels/matmul/linear.cuh", "matmul_linear"};
  }
}

TensorMap map_of(Queue& queue, const Product& product, const Matrix& stored, int box_rows) {
  const auto wide = [](std::int64_t value) { return static_cast<std::uint64_t>(value); };
  return queue.tensor_map({.data = stored.data,
                           .dtype = product.dtype,
                           .rank = 3,
                           .sizes = {wide(stored.columns), wide(stored.rows), wide(product.batch)},
                           .byte_strides = {wide(stored.row_stride * kElementBytes),
                                            wide(stored.batch_stride * kElementBytes)},
                           .box = {kBoxSize, static_cast<std::uint32_t>(box_rows), 1}});
}

Params params_for(Queue& queue, const Product& product, const ProductTiling& tiling) {
  Params params{};
  for (int i = 0; i < std::ssize(product.a); ++i) {
    const Matrix stored = as_stored(product.a[i], is_transposed(product.a));
    params.a[i] = map_of(queue, product, stored, kBoxSize);
  }
  const int b_columns = product.column_parts() * product.factors();
  for (int i = 0; i < std::ssize(product.b); ++i) {
    const Matrix stored = as_stored(product.b[i], is_transposed(product.b));
    params.b[i % b_columns * product.depth_parts + i / b_columns] =
        map_of(queue, product, stored, shared_box_rows(tiling.width));
  }
  if (product.addend.data != nullptr) {
    params.addend = map_of(queue, product, product.addend, kBoxSize);
  }
  std::ranges::transform(product.out, params.out, rows_of);
  std::ranges::transform(product.inputs, params.inputs, rows_of);
  std::ranges::transform(product.input_gradients, params.input_gradients, rows_of);
  std::ranges::transform(product.biases, params.biases, &Matrix::data);
  params.product_scale = product.product_scale, params.addend_scale = product.addend_scale;

  params.rows = tiling.rows, params.columns = tiling.columns, params.depth = tiling.depth;
  const std::int64_t tiles = product.batch * tiling.tiles_per_matrix;
  params.tickets = static_cast<int>(tiles + tiling.halved_tiles);
  params.whole_tickets = static_cast<int>(tiles - tiling.halved_tiles);
  params.tiles_per_matrix = Divisor(static_cast<int>(tiling.tiles_per_matrix));
  params.bands_per_sweep = kBandsPerSweep;
  return params;
}

}  // namespace

Matrix Matrix::of(const TensorView& tensor) {
  if (!tensor) return {};
  const int last = tensor.rank - 1;
  return {.data = tensor.data,
          .rows = last > 0 ? tensor.shape[last - 1] : 1,
          .columns = tensor.shape[last],
          .row_stride = last > 0 ? tensor.strides[last - 1] : tensor.shape[last],
          .column_stride = tensor.strides[last],
          .batch_stride = last > 1 && tensor.shape[0] > 1 ? tensor.strides[0] : 0};
}

bool can_multiply(const Gpu& gpu, const Product& product) {
  const auto all = [](std::span<const Matrix> matrices, auto condition) {
    return std::ranges::all_of(matrices, condition);
  };
  return gpu.architecture == kHopper && product.batch > 0 &&
         (product.dtype == DType::kFloat16 || product.dtype == DType::kBFloat16) &&
         std::max({product.a.size(), product.b.size(), product.out.size()}) <= kMaxGrid &&
         can_load(product.a) && can_load(product.b) &&
         all(product.b, [](const Matrix& b) { return b.columns % kAlignedElements == 0; }) &&
         all(product.out, suits_epilogue) && all(product.inputs, suits_epilogue) &&
         all(product.input_gradients, suits_epilogue) && all(product.biases, suits_epilogue) &&
         suits_epilogue(product.addend) &&
         choose_tiling(gpu, product).tiles_per_matrix <= kMaxTiles / product.batch;
}

void multiply(Queue& queue, const Product& product) {
  const ProductTiling tiling = choose_tiling(queue.gpu(), product);
  Kernel kernel = kernel_of(product.epilogue);
  kernel.with({{"kDType", static_cast<int>(product.dtype)},
               {"kWidth", tiling.width},
               {"kStages", tiling.stages},
               {"kSharedBytes", tiling.shared_bytes},
               {"kTransposedA", is_transposed(product.a)},
               {"kTransposedB", is_transposed(product.b)},
               {"kFactors", product.factors()},
               {"kSymmetric", product.symmetric},
               {"kAddend", static_cast<int>(addend_of(product))},
               {"kActivation", static_cast<int>(product.activation)}});
  queue.launch(kernel,
               {.blocks = tiling.clusters * kClusterBlocks,
                .threads = kBlockThreads,
                .shared_bytes = tiling.shared_bytes,
                .overlaps_previous = true},
               params_for(queue, product, tiling));
}

}  // namespace warploom::cuda
