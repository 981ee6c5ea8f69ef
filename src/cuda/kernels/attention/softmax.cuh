#pragma once

#include "cuda/kernels/attention/dropout.cuh"

namespace warploom {

/// The end of one row's softmax.
struct RowTotals {
  float output_scale, lse, lse_residual;
};

/// Part of one row's softmax: the sum of its weights, which are relative to `maximum`.
struct alignas(8) SoftmaxRow {
  float maximum = -infinity(), sum = 0;

  /// The maximum, but never minus infinity, which would meet itself in a subtraction.
  WARPLOOM_INLINE float origin() const { return maximum == -infinity() ? 0 : maximum; }

  /// What makes its weights relative to the maximum of `later`, which is no smaller.
  WARPLOOM_INLINE float correction_to(const SoftmaxRow& later, const AttentionParts& parts) const {
    return fast_exp2((maximum - later.origin()) * score_unit(parts));
  }

  /// Adds up the shares that the lanes of a quad hold.
  WARPLOOM_INLINE SoftmaxRow across_quad() const { return {maximum, lane_sum<kQuad>(sum)}; }

  WARPLOOM_INLINE RowTotals finish(const AttentionParts& parts, int head) const {
    // The true maximum is top * scale: the product is left to multiply-adds, which keep it whole.
    float top = origin(), scale = score_scale(parts), total = sum, share = 1;
    if (parts.sinks != nullptr) {
      const float sink = parts.sinks[head], lead = fmaf(top, -scale, sink);
      const bool sink_leads = sum == 0 ? sink != -infinity() : lead > 0;
      const float lesser_weight = fast_exp(-fabsf(lead));
      if (sink_leads) share = lesser_weight, top = sink, scale = 1;
      total = fmaf(sum, share, sink_leads ? 1 : lesser_weight);
    }
    const float log_total = fast_log(total), lse = fmaf(top, scale, log_total);
    const bool empty = total == 0;
    return {.output_scale = empty ? 0 : share * keep_scale(parts) * fast_reciprocal(total),
            .lse = lse,
            .lse_residual = empty ? 0 : fmaf(top, scale, -lse) + log_total};
  }
};

/// The RowTotals of a thread's two rows in a fragment.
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
/// Any number near a row's maximum serves to keep exponentials in range, so the one in use moves
/// only when a score passes it by slack(). Most tiles then need no shuffle, and no rescaling of the
/// output.
class Softmax {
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
    float tops[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
    for (int i = 4; i < scores.kSize; ++i) tops[i % 4] = fmaxf(tops[i % 4], scores[i]);
    const float top[2] = {fmaxf(tops[0], tops[1]), fmaxf(tops[2], tops[3])};

    const float rise = fmaxf(top[0] - rows_[0].maximum, top[1] - rows_[1].maximum);
    const auto from_origin = [&](float score, int i) { return score - rows_[half_of(i)].origin(); };
    moved_ = any_lane(rise * score_unit(parts) > slack() || large_);
    if (moved_) {
      move_maximum(top, parts);
      if (large_) scores.transform(from_origin);
    }
    if (kFloat32) scores.transform(from_origin);
  }
  template <int kColumns>
  WARPLOOM_INLINE void exponentiate(Fragment<kColumns>& scores, const AttentionParts& parts) {
    const float unit = score_unit(parts);
    scores.transform([&](float score, int i) {
      const float weight = fast_exp2(fmaf(score, unit, -shift_[half_of(i)]));
      rows_[half_of(i)].sum += weight;
      return weight;
    });
  }

  template <int kColumns>
  WARPLOOM_INLINE void rescale(Fragment<kColumns>& output) const {
    if (moved_) output.scale_rows(correction_);
  }

  /// The sum is this thread's share.
  WARPLOOM_INLINE const SoftmaxRow& row(int half) const { return rows_[half]; }

  WARPLOOM_INLINE SoftmaxTotals finish(const AttentionParts& parts, int head) const {
    const RowTotals near = rows_[0].across_quad().finish(parts, head);
    const RowTotals far = rows_[1].across_quad().finish(parts, head);
    return {{near.output_scale, far.output_scale},
            {near.lse, far.lse},
            {near.lse_residual, far.lse_residual}};
  }

 private:
  /// In exponents of two. A key that dominates its row must get the weight 1, which is exact, or
  /// the output would take all of its rounding: so no weight may pass twice the sum so far.
  WARPLOOM_INLINE float slack() const {
    // 2^8 is far below float16's limit. In float32 a larger exponent's own rounding would show.
    constexpr float kMost = kFloat32 ? 2 : 8;
    return fminf(fmaxf(fast_log2(fminf(rows_[0].sum, rows_[1].sum)), 0) + 1, kMost);
  }

  WARPLOOM_INLINE void move_maximum(const float (&top)[2], const AttentionParts& parts) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const SoftmaxRow before = rows_[half];
      rows_[half].maximum = fmaxf(before.maximum, lane_max<kQuad>(top[half]));
      correction_[half] = before.correction_to(rows_[half], parts);
      rows_[half].sum *= correction_[half];
      shift_[half] = rows_[half].origin() * score_unit(parts);
    }
    large_ = !kFloat32 && any_lane(fmaxf(fabsf(shift_[0]), fabsf(shift_[1])) > kLargeExponent);
    if (large_ || kFloat32) shift_[0] = shift_[1] = 0;
  }

  SoftmaxRow rows_[2];
  float shift_[2] = {0, 0}, correction_[2] = {1, 1};
  bool moved_ = false, large_ = false;
};

}  // namespace warploom
