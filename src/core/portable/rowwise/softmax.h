#pragma once

#include "core/portable/rowwise/problem.h"

namespace warploom {

constexpr float kLowestFloat = -0x1.fffffep127F;

template <class Row, class Value>
WARPLOOM_INLINE Value exponential(Value x) {
  return Row::Math::exp2(x * activation_detail::kLog2OfE);
}

/// A row's sum of exponentials. Each lane or thread follows a peak of its own, so one sweep with
/// no meeting serves a row of any length. Peaks stay finite, and -inf minus -inf never forms.
template <class Row>
struct Partition {
  using Value = typename Row::Value;

  Value own_peak = Value{} + kLowestFloat, own_total{};

  /// Hands each exponential, relative to `own_peak`, to `observe`.
  template <class Segment, class Score, class Observe>
  WARPLOOM_INLINE void absorb(Segment& segment, const Score& score, const Observe& observe) {
    Value peak = own_peak, total{};
    segment.for_each([&](auto& at) { peak = Row::maximum(score(at), peak); });
    segment.for_each([&](auto& at) {
      const Value weight = exponential<Row>(score(at) - peak);
      total += weight;
      observe(at, weight);
    });
    own_total = own_total * exponential<Row>(own_peak - peak) + total;
    own_peak = peak;
  }

  /// Turns an exponential relative to `own_peak` into one relative to the row's.
  WARPLOOM_INLINE Value share(float row_peak) const {
    return exponential<Row>(own_peak - row_peak);
  }
};

/// Which of a row's columns the causal rule, and a boolean mask in kY, leave visible.
template <class Row>
class Visibility {
 public:
  using Value = typename Row::Value;

  WARPLOOM_INLINE explicit Visibility(const Row& row)
      : causal_(row.variant().causal),
        has_flags_(row.dtype(kY) == kBoolOperand),
        end_(causal_ ? row.problem().queries.divide(row.number()).remainder + 1
                     : row.problem().width) {}

  WARPLOOM_INLINE int end() const { return end_; }
  WARPLOOM_INLINE bool has_flags() const { return has_flags_; }

  template <class Place>
  WARPLOOM_INLINE Value filter(const Place& at, Value value, float hidden) const {
    if (has_flags_) value = at.read(kY) != 0.F ? value : Value{} + hidden;
    if (causal_) value = at.column() < end_ ? value : Value{} + hidden;
    return value;
  }

 private:
  bool causal_, has_flags_;
  int end_;
};

/// Of kX under the mask kY, into kOut. A row with nothing visible gives 0, or its logarithm.
template <class Row>
WARPLOOM_INLINE void softmax(Row& row) {
  using Value = typename Row::Value;
  const Visibility<Row> visible(row);
  const bool logarithm = row.variant().logarithm, adds = row.has(kY) && !visible.has_flags();
  row.load(visible.end());
  const auto score = [&](auto& at) {
    const Value x = adds ? at.read(kX) + at.read(kY) : at.read(kX);
    return at.inside(visible.filter(at, x, -Row::infinity()), -Row::infinity());
  };
  Partition<Row> partition;
  row.for_each_segment([&](auto& segment) {
    partition.absorb(segment, score, [&](auto& at, Value weight) {
      if (!logarithm) at.kept() = weight;
    });
  });
  const float peak = row.max(partition.own_peak);
  const Value share = partition.share(peak);
  const float total = row.sum(partition.own_total * share)[0];

  if (logarithm) {
    const float log_total = total == 0 ? 0 : Row::log(total);
    row.produce([&](auto& at) { at.write(kOut, score(at) - peak - log_total); });
  } else {
    const Value factor = share * (total == 0 ? 0 : 1 / total);
    const auto weight = [&](auto& at) { return exponential<Row>(score(at) - partition.own_peak); };
    row.produce([&](auto& at) { at.write(kOut, at.recall(weight) * factor); });
  }
}

/// From the softmax in kX and its gradient in kGrad, into kOutX.
template <class Row>
WARPLOOM_INLINE void softmax_gradient(Row& row) {
  using Value = typename Row::Value;
  const Visibility<Row> visible(row);
  if (row.variant().logarithm) {
    row.load();
    Value gradients{}, alive{};
    row.for_each([&](auto& at) {
      gradients += at.read(kGrad);
      alive = at.inside(at.read(kX), -Row::infinity()) == -Row::infinity() ? alive : Value{} + 1.F;
    });
    const Totals<2> totals = row.sum(gradients, alive);
    row.produce([&](auto& at) {
      const Value dx = at.read(kGrad) - exponential<Row>(at.read(kX)) * totals[0];
      at.write(kOutX, totals[1] == 0 ? Value{} : visible.filter(at, dx, 0.F));
    });
  } else {
    row.load(visible.end());
    Value products{};
    row.for_each(
        [&](auto& at) { products += visible.filter(at, at.read(kX) * at.read(kGrad), 0); });
    const float mean = row.sum(products)[0];
    row.produce([&](auto& at) {
      at.write(kOutX, visible.filter(at, at.read(kX) * (at.read(kGrad) - mean), 0.F));
    });
  }
}

/// A row's class, which counts unless it is ignored or out of range.
struct RowClass {
  int column;
  bool ignored, counts;

  WARPLOOM_INLINE RowClass(const RowProblem& problem, int row) {
    const i64 given = problem.loss.classes[row];
    column = static_cast<int>(given);
    ignored = given == problem.loss.ignored_class;
    counts = !ignored && given >= 0 && given < problem.width;
  }
};

/// Of the logits in kX. A class out of range gives a NaN loss.
template <class Row>
WARPLOOM_INLINE void cross_entropy(Row& row) {
  using Value = typename Row::Value;
  const RowLosses& loss = row.problem().loss;
  const RowClass target(row.problem(), row.number());
  row.load();
  const float chosen = target.counts ? row.peek(kX, target.column) : 0;
  const float anchor = chosen > kLowestFloat ? chosen : 0;  // Keeps a sum of large logits exact.
  Partition<Row> partition;
  Value offsets{};
  row.for_each_segment([&](auto& segment) {
    partition.absorb(
        segment, [](auto& at) { return at.inside(at.read(kX), -Row::infinity()); },
        [&](auto& at, Value) { offsets += at.inside(at.read(kX) - anchor, 0.F); });
  });
  const float peak = row.max(partition.own_peak);
  const float total = row.sum(partition.own_total * partition.share(peak))[0];
  float gap = peak - chosen;
  if (row.variant().smoothed) {
    const float mean_offset = row.sum(offsets)[0] * row.problem().inverse_width;
    gap = (1 - loss.smoothing) * gap + loss.smoothing * (peak - anchor - mean_offset);
  }
  if (!row.leads()) return;
  const float uncounted = target.ignored ? 0 : Row::infinity() * 0;
  loss.losses[row.number()] = target.counts ? gap + Row::log(total) : uncounted;
  loss.statistics[row.number()] = {peak, 1 / total};
}

/// From the logits in kX, into kOutX.
template <class Row>
WARPLOOM_INLINE void cross_entropy_gradient(Row& row) {
  using Value = typename Row::Value;
  const RowLosses& loss = row.problem().loss;
  row.load();
  const RowClass target(row.problem(), row.number());
  const RowLosses::Statistics statistics = loss.statistics[row.number()];
  const float gradient = loss.gradients != nullptr ? loss.gradients[row.number()] : 1;
  const float elsewhere = loss.smoothing * row.problem().inverse_width;
  const Value of_others = Value{} + elsewhere, of_class = of_others + (1 - loss.smoothing);
  row.produce([&](auto& at) {
    const Value wanted = at.column() == target.column ? of_class : of_others;
    const Value weight = exponential<Row>(at.read(kX) - statistics.peak);
    const Value dx = (weight * statistics.inverse_total - wanted) * gradient;
    at.write(kOutX, target.counts ? dx : Value{});
  });
}

}  // namespace warploom
