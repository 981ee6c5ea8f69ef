// dK and dV, and usually dQ, for head sizes up to 128. Each of two warpgroups owns 64 keys and
// walks the queries. Scores are computed transposed, so P and dS feed the dV and dK products
// straight from registers.
//
// For dQ, dS also goes to shared memory, where each warpgroup reads both halves for its share of
// the product. That product lags one step, so neither warpgroup waits for the other, and one's
// exponentials hide behind the other's products.

#include "cuda/kernels/attention/gradient.cuh"
#include "cuda/kernels/attention/hopper/producer.cuh"

namespace warploom {

static_assert(kGroups == 2 && kKeyRows == kGroups * kGroupRows);

// The warpgroups share a tile of dQ by rows if it has enough of them, and otherwise by columns.
constexpr bool kSharesByRows = kQueryRows == kGroups * kGroupRows;
constexpr int kShareColumns =
    kSharesByRows ? kHeadSize : (kHeadSize > kPanelColumns ? kPanelColumns : kPanelColumns / 2);
constexpr bool kQueryGrad = kSumsQueryGrad || kStoresQueryGrad;

using ScoreGradTile = SwizzledTile<Element, kKeyRows, kQueryRows>;
using ScoreGradRing = Ring<ScoreGradTile, kQueryGrad ? 2 : 0, PipelineEnd>;

/// A warp's rows of dQ, on their way to the sums.
struct StagedShare {
  float4 values[kShareColumns / 8][kWarpSize];
};
using StagedShares = SharedArray<StagedShare, kSumsQueryGrad ? kConsumerWarps : 0, ScoreGradRing>;

class KeyGradientConsumer : Consumer {
 public:
  static constexpr int kSharedEnd = StagedShares::kEnd;
  WARPLOOM_INLINE static void init_rings() { ScoreGradRing::init(kConsumerWarps, kConsumerWarps); }

  using Consumer::Consumer;

  WARPLOOM_INLINE void run() {
    while (receive_work()) {
      const Work& work = work_slot();
      k_grad_.clear(), v_grad_.clear();
      lagging_head_ = kNoWork;
      v.wait();
      while (!advance(work)) {
      }

      QueryGradShare share;
      if constexpr (kQueryGrad) start_query_grad(share);
      store_key_grads(work);
      if constexpr (kQueryGrad) wait_for(share);
      k.release();
      if constexpr (kQueryGrad) deliver_query_grad(share, work);
    }
    if (kSumsQueryGrad) wait_for_bulk_reads();
  }

 private:
  using QueryGradShare = Fragment<kShareColumns>;

  /// Returns whether the walk has ended.
  WARPLOOM_INLINE bool advance(const Work& work) {
    Fragment<kQueryRows> scores, grads;
    const Step step = receive_step();
    const EarlyStatistics<kQueryRows, kShift> statistics(StepStatistics::at(q.stage()).rows[0]);
    start_multiply(scores, k.slot().view<kGroupRows>(group_row()), transposed(q.slot().view()));
    out_grad.wait();
    start_multiply(grads, v.slot().view<kGroupRows>(group_row()),
                   transposed(out_grad.slot().view()));
    const bool last = is_last(step);

    const ScorePlace<kSide> place{parts_, work, step, warp_row()};
    wait_for<1>(scores);
    const auto weights = recover_weights(scores, place, bias_reader(), statistics);
    wait_for(grads);
    v.release(last);
    to_score_gradient(grads, weights.through_cap, parts_, statistics);
    const auto kept_weights = kept(weights.plain);
    const auto score_grads = rounded<Element>(grads);

    start_accumulate(v_grad_, kept_weights, out_grad.slot().view());
    if constexpr (kQueryGrad) {
      // A walk's first dQ product runs on garbage and is dropped: skipping it would need a branch.
      QueryGradShare share;
      share_score_grads(score_grads);
      start_query_grad(share);
      wait_for<1>(v_grad_);
      out_grad.release();
      start_accumulate(k_grad_, score_grads, q.slot().view());
      wait_for<1>(share);
      if (is_lagging()) deliver_query_grad(share, work);
      lagging_head_ = uniform(step.head), lagging_row_ = uniform(step.first);
    } else {
      start_accumulate(k_grad_, score_grads, q.slot().view());
      wait_for<1>(v_grad_);
      out_grad.release();
    }
    wait_for(k_grad_);
    q.release();
    return last;
  }

  WARPLOOM_INLINE bool is_lagging() const { return lagging_head_ != kNoWork; }
  WARPLOOM_INLINE int share_column() const { return kSharesByRows ? 0 : group() * kShareColumns; }

  WARPLOOM_INLINE void share_score_grads(const PackedFragment<Element, kQueryRows>& score_grads) {
    score_grads_out_.acquire();
    score_grads_out_.slot().store_rows(warp_row(), score_grads);
    publish_to_async_readers();
    score_grads_out_.publish();
  }

  WARPLOOM_INLINE void start_query_grad(QueryGradShare& share) {
    if (is_lagging()) score_grads_in_.wait();
    const ScoreGradTile& score_grads = score_grads_in_.slot();
    start_multiply(
        share,
        transposed(score_grads.view<kKeyRows, kGroupRows>(0, kSharesByRows ? group_row() : 0)),
        k.slot().view<kKeyRows, kShareColumns>(0, share_column()));
  }

  WARPLOOM_INLINE void deliver_query_grad(QueryGradShare& share, const Work& work) {
    score_grads_in_.release();
    const int row = lagging_row_ + warp_row() % kQueryRows, column = share_column();
    if constexpr (kStoresQueryGrad) {
      share.scale(parts_.scale);
      store(rows_from<Element, kHeadSize>(params_.q_grad, work.queries, lagging_head_, row, column),
            share);
    } else {
      const int columns = min(kHeadSize - column, kShareColumns);
      auto& staged = StagedShares::at(warp_).values;
      wait_for_bulk_reads();
      __syncwarp();
#pragma unroll
      for (int i = 0; i < share.kSize; i += 4) {
        staged[i / 4][lane()] = {share[i], share[i + 1], share[i + 2], share[i + 3]};
      }
      publish_to_async_readers();
      __syncwarp();
      if (columns > 0 && elect_one()) {
        start_bulk_add(query_grad_sums(params_.buffers, work, lagging_head_, row, column),
                       shared_address(staged), columns * kFragmentRows * sizeof(float));
      }
    }
  }

  WARPLOOM_INLINE void store_key_grads(const Work& work) {
    const int row = work.first + warp_row();
    v_grad_.scale(keep_scale(parts_));
    store(key_grad_rows<kSplit, kValueSize>(params_.v_grad, work, row), v_grad_);
    k_grad_.scale(parts_.scale);
    store(key_grad_rows<kSplit, kHeadSize>(params_.k_grad, work, row), k_grad_);
  }

  Fragment<kHeadSize> k_grad_;
  Fragment<kValueSize> v_grad_;
  ScoreGradRing score_grads_out_, score_grads_in_;
  int lagging_head_, lagging_row_;  ///< The step whose dQ is still to be computed.
};

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    attention_hopper_key_gradient(const __grid_constant__ HopperParams params) {
  run_block<KeyGradientConsumer>(params);
}

}  // namespace warploom
