// dQ alone, for when the key tiles do not add it up: each warpgroup owns 64 queries and walks the
// keys, as in the forward pass. That repeats two products, but needs no atomic addition.

#include "cuda/kernels/attention/gradient.cuh"
#include "cuda/kernels/attention/hopper/producer.cuh"

namespace warploom {

class QueryGradientConsumer : Consumer {
 public:
  static constexpr int kSharedEnd = PipelineEnd::kEnd;
  WARPLOOM_INLINE static void init_rings() {}

  using Consumer::Consumer;

  WARPLOOM_INLINE void run() {
    while (receive_work()) {
      const Work& work = work_slot();
      const int row = work.first + warp_row();
      const RowStatistics statistics(params_.buffers, work, row);
      q_grad_.clear();
      out_grad.wait();
      while (!advance(work, statistics)) {
      }
      q_grad_.scale(parts_.scale);
      store(rows_from<Element, kHeadSize>(params_.q_grad, work.queries, work.head, row), q_grad_);
    }
  }

 private:
  /// Returns whether the walk has ended.
  WARPLOOM_INLINE bool advance(const Work& work, const RowStatistics& statistics) {
    Fragment<kKeyRows> scores, grads;
    const Step step = receive_step();
    start_multiply(scores, q.slot().view<kGroupRows>(group_row()), transposed(k.slot().view()));
    v.wait();
    start_multiply(grads, out_grad.slot().view<kGroupRows>(group_row()),
                   transposed(v.slot().view()));
    const bool last = is_last(step);

    wait_for<1>(scores);
    q.release(last);
    const ScorePlace<kSide> place{parts_, work, step, warp_row()};
    const auto weights = recover_weights(scores, place, bias_reader(), statistics);

    wait_for(grads);
    v.release();
    out_grad.release(last);
    to_score_gradient(grads, weights.through_cap, parts_, statistics);
    start_accumulate(q_grad_, rounded<Element>(grads), k.slot().view());
    wait_for(q_grad_);
    k.release();
    return last;
  }

  Fragment<kHeadSize> q_grad_;
};

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    attention_hopper_query_gradient(const __grid_constant__ HopperParams params) {
  run_block<QueryGradientConsumer>(params);
}

}  // namespace warploom
