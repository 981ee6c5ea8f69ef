#pragma once

#include "cuda/kernels/attention/decode/rows.cuh"

namespace warploom {

/// A block's share of one pass.
struct Segment {
  Work work;
  int rows;        ///< That exist.
  Interval keys;   ///< Possibly none.
  Interval clear;  ///< The keys that all its rows see.
  Sharers sharers;
  i64 piece_row;  ///< Where its first row goes among the Pieces, unless it is whole.

  WARPLOOM_INLINE bool is_whole() const { return sharers.count == 1; }

  WARPLOOM_INLINE Step step_at(int first, int size) const {
    return {.first = first,
            .flags = clear.covers({first, first + size}) ? 0 : Step::kMasked,
            .pattern_bits = PatternBlock::kFull};
  }
};

/// Walks a block's run of a Partition whose unit is kUnitKeys keys. Each warp finds the run for
/// itself, from the lengths on the device: that is quicker than a kernel that plans for all.
class Run {
 public:
  WARPLOOM_INLINE explicit Run(const DecodeParams& params)
      : params_(params), member_(Member::numbered(blockIdx.x, params.partition)) {
    const i64 total = total_units();
    each_ = max(ceil_div(total, params.partition.teams), i64{1});
    at_ = member_.team * each_;
    end_ = min(at_ + each_, total);
    if (at_ < end_) find_first_sequence();
  }

  WARPLOOM_INLINE const Member& member() const { return member_; }

  /// Returns false at the end of the run.
  WARPLOOM_INLINE bool next(Segment& segment) {
    // All lanes agree; the votes tell the compiler so.
    while (any_lane(at_ < end_ && sequence_ < params_.parts.sequences)) {
      const Extent extent = extent_of(sequence_);
      if (any_lane(at_ >= origin_ + extent.units())) {
        origin_ += extent.units(), ++sequence_;
      } else if (any_lane(take_segment(extent, segment))) {
        segment.keys = {uniform(segment.keys.begin), uniform(segment.keys.end)};
        return true;
      }
    }
    return false;
  }

 private:
  struct Extent {
    Interval keys;  ///< That any query sees.
    int passes, pass_units;

    WARPLOOM_INLINE i64 units() const { return i64{passes} * pass_units; }
  };

  WARPLOOM_INLINE Extent extent_of(int sequence) const {
    const Partition& partition = params_.partition;
    const Visibility visibility = visibility_of(params_.parts, member_.work(params_, sequence, 0));
    const int queries = visibility.queries <= partition.most_queries ? visibility.queries : 0;
    const int row_tiles = ceil_div(queries * partition.group.value(), kRows);
    const Interval keys = visibility.met_by_any(Side::kQueries, {0, max(queries, 1)});
    const int units = max(ceil_div(keys.size(), kUnitKeys) + partition.overhead_units, 1);
    return {keys, partition.row_tiles.divide(row_tiles + partition.row_tiles.value() - 1).quotient,
            kRagged ? units : round_up(units, partition.unit_multiple)};
  }

  WARPLOOM_INLINE i64 units_of(int sequence) const {
    const int last = params_.parts.sequences - 1;
    const i64 units = extent_of(min(sequence, last)).units();
    return sequence <= last ? units : 0;
  }

  WARPLOOM_INLINE i64 total_units() const {
    if constexpr (kRagged) {
      i64 units = 0;
#pragma unroll 4
      for (int first = 0; first < params_.parts.sequences; first += kWarpSize) {
        units += units_of(first + lane());
      }
      return lane_sum<kWarpSize>(units);
    } else {
      return units_of(0) * params_.parts.sequences;
    }
  }

  WARPLOOM_INLINE void find_first_sequence() {
    if (!kRagged) sequence_ = at_ / units_of(0), origin_ = sequence_ * units_of(0);
    int passed = kRagged ? kWarpSize : 0;
    while (passed == kWarpSize && sequence_ < params_.parts.sequences) {
      const i64 ends = origin_ + running_lane_sum(units_of(sequence_ + lane()));
      passed = __popc(__ballot_sync(kAllLanes, ends <= at_));
      if (passed > 0) origin_ = __shfl_sync(kAllLanes, ends, passed - 1);
      sequence_ += passed;
    }
  }

  /// Returns false if the pass has no rows for this block.
  WARPLOOM_INLINE bool take_segment(const Extent& extent, Segment& segment) {
    const int pass = (at_ - origin_) / extent.pass_units;
    const i64 begin = origin_ + i64{pass} * extent.pass_units, end = begin + extent.pass_units;
    const int first_unit = at_ - begin;
    at_ = min(end, end_);

    const int first_team = begin / each_, last_team = (end - 1) / each_;
    segment.sharers = {first_team, last_team - first_team + 1};
    segment.piece_row = member_.piece_row(params_.partition, segment.sharers, member_.team);

    const Work& work = segment.work = member_.work(params_, sequence_, pass);
    segment.rows = rows_in(work, params_.partition);
    if (segment.rows <= 0) return false;
    const Interval queries{QueryRow(params_.partition, work, 0).query,
                           QueryRow(params_.partition, work, segment.rows - 1).query + 1};
    const Visibility visibility = visibility_of(params_.parts, work);
    const Interval met = visibility.met_by_any(Side::kQueries, queries);
    // Only whole units are skipped, so that no step reaches into the next team's keys.
    const int skipped = max(first_unit, (met.begin - extent.keys.begin) / kUnitKeys);
    const int stop = extent.keys.begin + static_cast<int>(at_ - begin) * kUnitKeys;
    segment.keys = {extent.keys.begin + skipped * kUnitKeys, min(stop, met.end)};
    segment.clear = visibility.met_by_all(Side::kQueries, queries);
    return true;
  }

  const DecodeParams& params_;
  Member member_;
  i64 each_, at_, end_;  ///< In units: the length of a run, and what is left of this one.
  int sequence_ = 0;
  i64 origin_ = 0;  ///< Of `sequence_`.
};

}  // namespace warploom
