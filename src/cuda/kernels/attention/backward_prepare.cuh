// The pass before the backward's products. A block takes one granule of queries, writes their
// statistics, and clears their dQ sums.

#include "cuda/kernels/attention/schedule.cuh"
#include "cuda/kernels/ptx/launch.cuh"
#include "cuda/kernels/ptx/mma.cuh"

namespace warploom {

constexpr int kThreads = kGranuleRows / kFragmentRows * kWarpSize;
constexpr int kDepth = 16;

/// A lane's quarter of 16 columns.
struct alignas(4 * sizeof(Element)) Quarter {
  Element items[kDepth / kQuad];

  WARPLOOM_INLINE u32 pair(int index) const { return reinterpret_cast<const u32*>(items)[index]; }
};

WARPLOOM_INLINE Quarter load_quarter(const GlobalRows<Element>& rows, int half, int first_column) {
  using Bits = Either<kFloat32, uint4, uint2>;
  const int row = lane_row() + 8 * half, column = 2 * lane_column();
  const auto* from = reinterpret_cast<const Bits*>(rows.at(row, column)) + first_column / kQuad;
  const bool exists = rows.holds(row, first_column + column);
  return __builtin_bit_cast(Quarter, exists ? __ldg(from) : Bits{});
}

/// The row sums of dO * O, for row lane_row() + 8 * half in all the lanes of a quad.
///
/// They are the diagonal of a tensor core's product, which rounds as it will for dO V'. So where a
/// row's output is one key's value, the two cancel exactly.
WARPLOOM_INLINE void sum_products(float (&sums)[2], const GlobalRows<Element>& out,
                                  const GlobalRows<Element>& out_grad) {
  float products[2][4] = {};
#pragma unroll 8
  for (int column = 0; column < kValueSize; column += kDepth) {
    const Quarter grads[2] = {load_quarter(out_grad, 0, column), load_quarter(out_grad, 1, column)};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Quarter values = load_quarter(out, half, column);
      if constexpr (kFloat32) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          products[half][i] += to_float(values.items[i]) * to_float(grads[half].items[i]);
        }
      } else {
        const u32 left[4] = {grads[0].pair(0), grads[1].pair(0), grads[0].pair(1), grads[1].pair(1)};
        const u32 right[2] = {values.pair(0), values.pair(1)};
        mma<Element>(products[half], left, right);
      }
    }
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float own = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const bool diagonal = half_of(i) == half && lane_column() + column_of(i) == lane_row();
      own += kFloat32 || diagonal ? products[half][i] : 0;
    }
    sums[half] = lane_sum<kQuad>(own);
  }
}

WARPLOOM_INLINE void write_statistics(const BackwardPassParams& params, const Work& work, int row,
                                      float dot) {
  float origin = 0, shift = infinity(), delta = 0;
  if (row < work.queries.length) {
    const i64 at = params.parts.lse_origin(work.queries, work.head) + row;
    const float lse = params.lse[at], scale = score_scale(params.parts);
    const float residual = params.lse_residual != nullptr ? params.lse_residual[at] : 0;
    if (lse != -infinity()) {
      if (fabsf(lse) * kLog2E > kLargeExponent) origin = lse / scale;
      shift = (fmaf(origin, -scale, lse) + residual) * kLog2E;
      delta = dot - (params.lse_grad != nullptr ? params.lse_grad[at] : 0);
    }
  }
  const BackwardBuffers& buffers = params.buffers;
  float* to = buffers.statistics + buffers.padded.index(work, work.head, row);
  to[kOrigin * buffers.statistic_stride] = origin;
  to[kShift * buffers.statistic_stride] = shift;
  to[kDelta * buffers.statistic_stride] = delta;
}

extern "C" __global__ void __launch_bounds__(kThreads)
    attention_backward_prepare(const __grid_constant__ BackwardPassParams params) {
  let_next_kernel_start();
  // In reverse, so that what the next kernel needs first is still in the L2 cache.
  const int ticket = ticket_count(params.schedule) - 1 - blockIdx.x;
  if (ticket < 0) return;
  const Work work = work_for<Side::kQueries, kGranuleRows>(ticket, params.schedule, params.parts);

  const int row = work.first + warp_index() * kFragmentRows;
  const auto rows_of = [&](const HeadTensor& tensor) {
    return rows_from<Element, kValueSize>(tensor, work.queries, work.head, row);
  };
  float dots[2];
  sum_products(dots, rows_of(params.out), rows_of(params.out_grad));
  if (params.buffers.query_grad_sums != nullptr) {
    auto* sums =
        reinterpret_cast<float4*>(query_grad_sums(params.buffers, work, work.head, work.first));
    for (int i = threadIdx.x; i < kGranuleRows * kHeadSize / 4; i += kThreads) sums[i] = {};
  }
  const int half = lane() % kQuad;
  if (half < 2) write_statistics(params, work, row + lane_row() + 8 * half, half == 0 ? dots[0] : dots[1]);
}

}  // namespace warploom
