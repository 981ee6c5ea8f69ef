#pragma once

// A warpgroup's sums over the depth. start() and advance() each leave one step running on the
// tensor cores, and advance() and finish() give the slot of the step before back.

#include "cuda/kernels/matmul/pipeline.cuh"

namespace warploom::matmul {

/// The tensor cores keep the sums, as float32 or as exact integers.
template <OperandKind kOf>
class AccumulatorOf {
 public:
  WARPLOOM_INLINE void start(const Operands& step, int warp, bool add = false) {
    start_step(sums_, step, warp, add);
  }

  WARPLOOM_INLINE void advance(Inbox& inbox, int warp) {
    const Operands& step = inbox.take().operands;
    // A sparse step reads its positions from a register for as long as it runs.
    if constexpr (kOf == OperandKind::kSparse) wgmma_wait<0>();
    start(step, warp, true);
    if constexpr (kOf != OperandKind::kSparse) wgmma_wait<1>();
    inbox.release_oldest();
  }

  WARPLOOM_INLINE Sums finish(Inbox& inbox) {
    wait_for(sums_);
    inbox.release_oldest();
    Sums result;
#pragma unroll
    for (int i = 0; i < Sums::kSize; ++i) result[i] = static_cast<float>(sums_.values[i]);
    return result;
  }

 private:
  template <class Own, class Step>
  WARPLOOM_INLINE static void start_step(Own& sums, const Step& step, int warp, bool add) {
    if constexpr (kOf == OperandKind::kInt8) {
      start_multiply_bytes(sums.values, view_of(step.a, warp), step.b_view(), add);
    } else {
      start_multiply(sums, view_of(step.a, warp), step.b_view(), add);
    }
  }

  Either<kOf == OperandKind::kInt8, IntegerFragment<kWidth>, Sums> sums_;
};

/// The fp8 tensor cores cut each term off 13 bits below their sum's leading bit, so a long sum
/// shrinks. Here they sum one step at a time, and the steps are added in float32. The other
/// warpgroup has them meanwhile.
class PromotingAccumulator {
 public:
  template <class Step>
  WARPLOOM_INLINE void start(const Step& step, int warp) {
    start_step(step, warp);
    totals_.clear();
  }

  template <class From>
  WARPLOOM_INLINE void advance(From& inbox, int warp) {
    finish(inbox);
    start_step(inbox.take().operands, warp);
  }

  WARPLOOM_INLINE const Sums& finish(Inbox& inbox) {
    wait_for(of_step_);
    inbox.release_oldest();
    totals_.transform([&](float total, int i) { return total + of_step_[i]; });
    pin(totals_);
    return totals_;
  }

 private:
  template <class Step>
  WARPLOOM_INLINE void start_step(const Step& step, int warp) {
    start_multiply_bytes(of_step_.values, view_of(step.a, warp), step.b_view(), false);
  }

  Sums of_step_, totals_;
};

using Accumulator =
    Either<kKind == OperandKind::kFloat8, PromotingAccumulator, AccumulatorOf<kKind>>;

}  // namespace warploom::matmul
