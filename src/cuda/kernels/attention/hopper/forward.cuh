// The forward pass. Each warpgroup owns 64 queries. It runs the softmax of one key tile while the
// tensor cores multiply the weights of the tile before by their values.

#include "cuda/kernels/attention/hopper/producer.cuh"
#include "cuda/kernels/attention/mask.cuh"
#include "cuda/kernels/attention/softmax.cuh"

namespace warploom {

class ForwardConsumer : Consumer {
 public:
  static constexpr int kSharedEnd = PipelineEnd::kEnd;
  WARPLOOM_INLINE static void init_rings() {}

  using Consumer::Consumer;

  WARPLOOM_INLINE void run() {
    if (group() == kGroups - 1) pass_turn();
    while (receive_work()) {
      begin_work();
      while (true) {
        finish_walk();
        // When the next queries are already here, their first product goes with this work's last.
        if (kQueryStages == 1 || !receive_work()) break;
        change_work();
      }
      end_work();
    }
  }

 private:
  using Scores = Fragment<kKeyRows>;

  WARPLOOM_INLINE void begin_work() {
    work_ = &work_slot();
    softmax_ = {};
    Scores scores;
    const Step step = receive_step();
    start_scores(scores);
    wait_for(scores);
    to_weights(scores, step);
    weights_ = kept(scores);
    output_.clear();
  }

  WARPLOOM_INLINE void finish_walk() {
    while (!walk_ended_) {
      Scores scores;
      const Step step = start_products(scores);
      wait_for<1>(scores);
      to_weights(scores, step);
      wait_for_output();
      weights_ = kept(scores);
      softmax_.rescale(output_);
    }
  }

  WARPLOOM_INLINE void change_work() {
    const Work& ended = *work_;
    work_ = &work_slot();
    Scores scores;
    const Step step = start_products(scores);
    const SoftmaxTotals totals = finish_softmax(ended);
    softmax_ = {};
    wait_for<1>(scores);
    to_weights(scores, step);
    wait_for_output();
    weights_ = kept(scores);
    store_output(ended, totals);
    output_.clear();
  }

  WARPLOOM_INLINE void end_work() {
    start_output();
    const SoftmaxTotals totals = finish_softmax(*work_);
    wait_for_output();
    store_output(*work_, totals);
  }

  WARPLOOM_INLINE void start_scores(Scores& scores) {
    if (kGathers) publish_to_async_readers();
    start_multiply(scores, q.slot().view<kGroupRows>(group_row()), transposed(k.slot().view()));
  }

  WARPLOOM_INLINE void start_output() {
    v.wait();
    if (kGathers) publish_to_async_readers();
    start_accumulate(output_, weights_, v.slot().view());
  }

  WARPLOOM_INLINE void wait_for_output() {
    wait_for(output_);
    v.release();
  }

  /// The next tile's scores, then the last tile's share of the output.
  WARPLOOM_INLINE Step start_products(Scores& scores) {
    const Step step = receive_step();
    take_turn();
    start_scores(scores);
    start_output();
    pass_turn();
    return step;
  }

  WARPLOOM_INLINE void to_weights(Scores& scores, const Step& step) {
    walk_ended_ = is_last(step);
    k.release();
    q.release(walk_ended_);
    const ScorePlace<kSide> place{parts_, *work_, step, warp_row()};
    modify_scores(scores, place, bias_reader());
    apply_mask(scores, place);
    softmax_.absorb(scores, parts_);
    mark_dropped(scores, place);
  }

  WARPLOOM_INLINE SoftmaxTotals finish_softmax(const Work& work) const {
    const SoftmaxTotals totals = softmax_.finish(parts_, work.head);
    totals.store(params_.outputs, parts_, work, work.first + warp_row());
    return totals;
  }

  WARPLOOM_INLINE void store_output(const Work& work, const SoftmaxTotals& totals) {
    output_.scale_rows(totals.output_scale);
    store(rows_from<Element, kValueSize>(params_.outputs.out, work.queries, work.head,
                                         work.first + warp_row(), value_column(work)),
          output_);
  }

  // Warpgroups take turns at the tensor cores, so that one's softmax hides behind another's
  // products.
  WARPLOOM_INLINE void take_turn() const { meet_at<2 * kGroupThreads>(kTurnBarriers + group()); }
  WARPLOOM_INLINE void pass_turn() const {
    arrive_at<2 * kGroupThreads>(kTurnBarriers + (group() + 1 == kGroups ? 0 : group() + 1));
  }

  const Work* work_;
  bool walk_ended_;
  Softmax softmax_;
  PackedFragment<Element, kKeyRows> weights_;
  Fragment<kValueColumns> output_;
};

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    attention_hopper_forward(const __grid_constant__ HopperParams params) {
  run_block<ForwardConsumer>(params);
}

}  // namespace warploom
