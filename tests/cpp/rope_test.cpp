#include "warploom/rope.h"

#include <gtest/gtest.h>

#include <array>
#include <cmath>

#include "cuda/rope.h"
#include "cuda/runtime/compiler.h"
#include "ops/rope_lowering.h"
#include "tools/ptxas_report.h"
#include "tools/rehearsal.h"
#include "warploom/error.h"

namespace warploom {
namespace {

TEST(Rope, TurnsByTheExactAngleFarIntoASequence) {
  std::array<float, 4> row{1, 1, 0, 0};
  std::int64_t position = 123'456'789;
  const TensorView q = TensorView::contiguous(row.data(), DType::kFloat32, {1, 1, 1, 4});
  apply_rope(
      {.q = q, .out = q, .positions = TensorView::contiguous(&position, DType::kInt64, {1, 1})});
  for (int pair = 0; pair < 2; ++pair) {
    const double angle = static_cast<double>(position) * (pair == 0 ? 1 : 0.01);
    EXPECT_NEAR(row[pair], std::cos(angle), 1e-6);
    EXPECT_NEAR(row[pair + 2], std::sin(angle), 1e-6);
  }
}

void expect_clean_kernel(int architecture, DType dtype, std::int64_t size, bool interleaved) {
  const TensorView q =
      TensorView::contiguous(nullptr, dtype, {2, 9, 8, size}, {Device::Kind::kCuda, 0});
  const Context context;
  cuda::Rehearsal rehearsal;
  cuda::Queue queue(tools::imaginary_gpu(architecture), context, rehearsal);
  cuda::apply_rope(queue, lower_rope({.q = q, .out = q, .rope = {.interleaved = interleaved}},
                                     Purpose::kExplain));
  ASSERT_EQ(std::ssize(rehearsal.kernels), ceil_div(size, 256));
  const std::string log = cuda::compile(rehearsal.kernels[0], architecture).log;
  const tools::PtxasReport ptxas(log);
  EXPECT_GT(ptxas.registers, 0);
  EXPECT_EQ(ptxas.spilled_bytes + ptxas.stack_bytes, 0) << log;
}

TEST(Rope, KernelsCompileWithoutSpills) {
  try {
    cuda::nvrtc();
  } catch (const CudaError& error) {
    GTEST_SKIP() << error.what();
  }
  expect_clean_kernel(90, DType::kBFloat16, 128, false);
  expect_clean_kernel(80, DType::kFloat16, 576, true);
  expect_clean_kernel(120, DType::kFloat32, 10, false);
}

}  // namespace
}  // namespace warploom
