#pragma once

#include "cuda/kernels/attention/dropout.cuh"

namespace warploom {

/// The end of a softmax, for a thread's two rows.
struct SoftmaxTotals {
  float output_scale[2];
  float lse[2], lse_residual[2];

  /// `row` is the fragment's first, inside the sequence.
  WARPLOOM_INLINE void store(const ForwardOutputs& to, const AttentionParts& parts,
                             const Work& work, int row) const {
    // The lanes of a quad hold the same totals, so each stores one of the four.
    const bool far = lane() % 2 != 0, residual = lane() / 2 % 2 != 0;
    float* rows = residual ? to.lse_residual : to.lse;
    const float near_value = residual ? lse_residual[0] : lse[0];
    const float far_value = residual ? lse_residual[1] : lse[1];
    row += lane_row() + (far ? 8 : 0);
    if (rows != nullptr && row < work.queries.length) {
      rows[parts.lse_origin(work.queries, work.head) + row] = far ? far_value : near_value;
    }
  }
};

/// The running softmax of a thread's two rows.
///
/// Any number near a row's maximum serves to keep exponentials in range, so `maximum_` moves only
/// when a score passes it by kSlack. Most tiles then need no shuffle, and no rescaling of the output.
class Softmax {
  // In exponents of two. Weights stay far below fp16's 65504; in float32 the largest must also have
  // small exponents, whose rounding does not show.
  static constexpr float kSlack = kFloat32 ? 2 : 8;

 public:
  /// Turns scores into weights. Products of earlier weights must then pass through rescale().
  template <int kColumns>
  WARPLOOM_INLINE void absorb(Fragment<kColumns>& scores, const AttentionParts& parts) {
    follow_maximum(scores, parts);
    exponentiate(scores, parts);
  }

  /// The two halves of absorb(). The second has no branch, so it can interleave with a product.
  template <int kColumns>
  WARPLOOM_INLINE void follow_maximum(Fragment<kColumns>& scores, const AttentionParts& parts) {
    const float unit = score_unit(parts);
    float tops[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
    for (int i = 4; i < scores.kSize; ++i) tops[i % 4] = fmaxf(tops[i % 4], scores[i]);
    const float top[2] = {fmaxf(tops[0], tops[1]), fmaxf(tops[2], tops[3])};

    const float lead = fmaxf(top[0] - maximum_[0], top[1] - maximum_[1]);
    const auto from_origin = [&](float score, int i) { return score - origin(half_of(i)); };
    moved_ = any_lane(lead * unit > kSlack || large_);
    if (moved_) {
      move_maximum(top, unit);
      if (large_) scores.transform(from_origin);
    }
    if (kFloat32) scores.transform(from_origin);
  }
  template <int kColumns>
  WARPLOOM_INLINE void exponentiate(Fragment<kColumns>& scores, const AttentionParts& parts) {
    const float unit = score_unit(parts);
    scores.transform([&](float score, int i) {
      const float weight = fast_exp2(fmaf(score, unit, -shift_[half_of(i)]));
      sum_[half_of(i)] += weight;
      return weight;
    });
  }

  template <int kColumns>
  WARPLOOM_INLINE void rescale(Fragment<kColumns>& output) const {
    if (moved_) output.scale_rows(correction_);
  }

  WARPLOOM_INLINE SoftmaxTotals finish(const AttentionParts& parts, int head) const {
    SoftmaxTotals totals;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float sum = lane_sum<kQuad>(sum_[half]), share = 1;
      // The true maximum is top * scale: the product is left to multiply-adds, which keep it whole.
      float top = origin(half), scale = score_scale(parts);
      if (parts.sinks != nullptr) {
        const float sink = parts.sinks[head], lead = fmaf(top, -scale, sink);
        const bool sink_leads = sum == 0 ? sink != -infinity() : lead > 0;
        const float lesser_weight = fast_exp(-fabsf(lead));
        if (sink_leads) share = lesser_weight, top = sink, scale = 1;
        sum = fmaf(sum, share, sink_leads ? 1 : lesser_weight);
      }
      const float log_sum = fast_log(sum), lse = fmaf(top, scale, log_sum);
      totals.output_scale[half] = sum == 0 ? 0 : share * keep_scale(parts) * fast_reciprocal(sum);
      totals.lse[half] = lse;
      totals.lse_residual[half] = sum == 0 ? 0 : fmaf(top, scale, -lse) + log_sum;
    }
    return totals;
  }

 private:
  /// The maximum, but never minus infinity, which would meet itself in a subtraction.
  WARPLOOM_INLINE float origin(int half) const {
    return maximum_[half] == -infinity() ? 0 : maximum_[half];
  }

  WARPLOOM_INLINE void move_maximum(const float (&top)[2], float unit) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float before = maximum_[half];
      maximum_[half] = fmaxf(before, lane_max<kQuad>(top[half]));
      correction_[half] = fast_exp2((before - origin(half)) * unit);
      sum_[half] *= correction_[half];
      shift_[half] = origin(half) * unit;
    }
    large_ = !kFloat32 && any_lane(fmaxf(fabsf(shift_[0]), fabsf(shift_[1])) > kLargeExponent);
    if (large_ || kFloat32) shift_[0] = shift_[1] = 0;
  }

  float maximum_[2] = {-infinity(), -infinity()};
  float shift_[2] = {0, 0}, sum_[2] = {0, 0}, correction_[2] = {1, 1};
  bool moved_ = false, large_ = false;
};

}  // namespace warploom
