#include "cuda/matmul/plan.h"

#include <array>

#include "cuda/matmul/tiling.h"

namespace warploom::cuda {
namespace {

/// Below this, cuBLAS wins with its smaller tiles and by splitting the depth.
constexpr double kLeastEfficiency = 0.75;

bool is_able(const Queue& queue, const Product& product) {
  return queue.context().settings.gpu_backend != GpuBackend::kMma &&
         can_multiply(queue.gpu(), product);
}

bool is_chosen(const Queue& queue, const Product& product, bool saves_work) {
  if (!is_able(queue, product)) return false;
  return queue.context().settings.gpu_backend == GpuBackend::kHopper ||
         (saves_work && choose_tiling(queue.gpu(), product).efficiency >= kLeastEfficiency);
}

/// The three products of a step. A tall X is multiplied from the right, and so is never transposed
/// in memory.
class NewtonSchulz {
 public:
  NewtonSchulz(const TensorView& x, const TensorView& out)
      : x_(Matrix::of(x)), next_(Matrix::of(out)), common_{.dtype = x.dtype, .batch = x.shape[0]} {}

  /// Each product has the shape and alignment of this one, or of x and out.
  Product last_product_for_planning() {
    const std::int64_t side = lesser(x_.rows, x_.columns);
    polynomial_ = {nullptr, side, side, side};
    return apply_polynomial(1);
  }

  void run(Queue& queue, std::span<const NewtonSchulzStep> steps) {
    const std::int64_t side = lesser(x_.rows, x_.columns);
    gram_ = allocate(queue, side, side);
    polynomial_ = allocate(queue, side, side);
    // The steps alternate between two buffers, and the last writes `out`.
    Matrix spare = steps.size() > 1 ? allocate(queue, x_.rows, x_.columns) : Matrix{};
    if (steps.size() % 2 == 0) std::swap(next_, spare);
    for (const NewtonSchulzStep& step : steps) {
      multiply(queue, square(is_tall() ? x_.transposed() : x_, gram_));
      multiply(queue, plus(square(gram_, polynomial_), step.c, gram_, step.b));
      multiply(queue, apply_polynomial(step.a));
      x_ = next_;
      std::swap(next_, spare);
    }
  }

 private:
  bool is_tall() const { return x_.rows > x_.columns; }

  Matrix allocate(Queue& queue, std::int64_t rows, std::int64_t columns) const {
    return {queue.allocate<std::uint16_t>(common_.batch * rows * columns),
            rows,
            columns,
            columns,
            1,
            rows * columns};
  }

  /// Valid until the next is made.
  Product product_of(const Matrix& a, const Matrix& b, const Matrix& out) {
    matrices_ = {a, b, out};
    Product product = common_;
    product.a = {&matrices_[0], 1}, product.b = {&matrices_[1], 1};
    product.out = {&matrices_[2], 1};
    return product;
  }

  Product square(const Matrix& factor, const Matrix& out) {
    Product product = product_of(factor, factor.transposed(), out);
    product.symmetric = true;
    return product;
  }

  static Product plus(Product product, float scale, const Matrix& addend, float addend_scale) {
    product.product_scale = scale, product.addend = addend, product.addend_scale = addend_scale;
    return product;
  }

  Product apply_polynomial(float x_scale) {
    return plus(is_tall() ? product_of(x_, polynomial_, next_) : product_of(polynomial_, x_, next_),
                1, x_, x_scale);
  }

  Matrix x_, next_, gram_, polynomial_;
  Product common_;
  std::array<Matrix, 3> matrices_;
};

}  // namespace

Plan multiply_or_decline(Queue& queue, const Product& product) {
  const bool is_plain =
      product.activation == Activation::kNone && product.a.size() == 1 && product.b.size() == 1;
  if (!is_chosen(queue, product, !is_plain)) return Plan::kLibrary;
  multiply(queue, product);
  return Plan::kKernel;
}

Plan multiply_if_able(Queue& queue, const Product& product) {
  if (!is_able(queue, product)) return Plan::kLibrary;
  multiply(queue, product);
  return Plan::kKernel;
}

Plan newton_schulz(Queue& queue, const TensorView& x, std::span<const NewtonSchulzStep> steps,
                   const TensorView& out) {
  NewtonSchulz iteration(x, out);
  if (!is_chosen(queue, iteration.last_product_for_planning(), true)) return Plan::kLibrary;
  iteration.run(queue, steps);
  return Plan::kKernel;
}

}  // namespace warploom::cuda
