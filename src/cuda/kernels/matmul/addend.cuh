#pragma once

// What joins the float32 sums before they are rounded. The tensor cores wait meanwhile, so each
// kind is constructed some steps ahead, and add_to() has nothing to wait for.

#include "cuda/kernels/matmul/pipeline.cuh"
#include "cuda/kernels/tile/global_rows.cuh"

namespace warploom::matmul {

struct NoAddend {
  WARPLOOM_INLINE NoAddend(const Params&, const Corner&) {}
  WARPLOOM_INLINE void add_to(Sums&, Inbox&, int) const {}
};

class BiasAddend {
 public:
  WARPLOOM_INLINE BiasAddend(const Params& params, const Corner& corner) {
    const int first = corner.column.first + lane_column();
    const int remaining = params.columns.sizes[0] - first;
#pragma unroll
    for (int i = 0; i < kWidth / 8; ++i) {
      const int box = i * 8 / kBoxSize, column = box / kFactors * kBoxSize + i * 8 % kBoxSize;
      const auto* bias = static_cast<const Element*>(params.biases[box % kFactors]);
      pairs_[i] = load_word_if(bias != nullptr && column < remaining, bias + first + column);
    }
  }

  WARPLOOM_INLINE void add_to(Sums& sums, Inbox&, int) const {
    sums.transform([&](float sum, int i) {
      const float2 bias = unpack<Element>(pairs_[i / 4]);
      return sum + (i % 2 == 0 ? bias.x : bias.y);
    });
  }

 private:
  u32 pairs_[kWidth / 8];
};

class MatrixAddend {
 public:
  WARPLOOM_INLINE MatrixAddend(const Params& params, const Corner&) : params_(params) {}

  WARPLOOM_INLINE void add_to(Sums& sums, Inbox& inbox, int warp) const {
    constexpr int kPortionColumns = AddendPortion::kWide * kBoxSize;
#pragma unroll
    for (int first = 0; first < kWidth; first += kPortionColumns) {
      const AddendPortion& portion = inbox.take().addend;
#pragma unroll
      for (int column = 0; column < lesser(kPortionColumns, kWidth - first); column += 16) {
        u32 pairs[4];
        portion.boxes[column / kBoxSize][warp / kGroupWarps].load_block(
            pairs, warp % kGroupWarps * kFragmentRows, column % kBoxSize);
#pragma unroll
        for (int pair = 0; pair < 4; ++pair) {
          const float2 added = unpack<Element>(pairs[pair]);
          const int i = (first + column) / 2 + 2 * pair;
          combine(sums[i], added.x), combine(sums[i + 1], added.y);
        }
      }
      // The other block's TMA writes here next, and may overtake reads that are merely issued.
      publish_to_async_readers();
      inbox.release_oldest();
    }
  }

 private:
  WARPLOOM_INLINE void combine(float& sum, float added) const {
    sum = sum * params_.product_scale + added * params_.addend_scale;
  }

  const Params& params_;
};

using TileAddend = Either<kAdded == Addend::kBias, BiasAddend,
                          Either<kAdded == Addend::kMatrix, MatrixAddend, NoAddend>>;

}  // namespace warploom::matmul
