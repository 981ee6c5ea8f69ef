#pragma once

#include "cpu/attention/walk.h"
#include "cpu/simd/math.h"

namespace warploom::cpu::WARPLOOM_ISA {

/// The scores of one panel and one tile of keys, [key][row]. Each part of the problem is a pass of
/// its own over the tile, which stays in the first-level cache. Both directions run this same code,
/// so the backward pass meets the very scores from which the LSE was made.
class Scores {
 public:
  Scores(const AttentionProblem& problem, Arena& arena)
      : tile(take_panel_tile(arena, kTileKeys)),
        cap_slopes(take_panel_tile(arena, problem.parts.softcap != 0 ? kTileKeys : 0)),
        problem_(problem),
        bias_(take_panel_tile(arena, problem.bias ? kTileKeys : 0)) {}

  /// Turns the scaled products that `tile` holds into scores. Hidden ones are minus infinity.
  [[gnu::noinline]] void complete(const Unit& unit, const Panel& panel, Sight sight) const {
    const AttentionParts& parts = unit.parts;
    if (parts.softcap != 0) cap(panel, sight.keys, parts.softcap);
    if (problem_.bias) add_bias(unit, panel, sight.keys);
    if (parts.alibi != nullptr) add_alibi(unit, panel, sight.keys);
    if (!panel.clear.covers(sight.keys)) hide_outside_band(unit, panel, sight.keys);
    if (sight.partial != PatternBlock::kFull) hide_outside_pattern(parts.pattern, panel, sight);
  }

  const Tile tile;
  const Tile cap_slopes;  ///< The derivative of the soft cap.

 private:
  /// Replaces the scores of one vector of rows by `change(scores, key)`, counting keys from 0.
  template <class Change>
  WARPLOOM_INLINE void update(int row, Interval keys, const Change& change) const {
    const Tile scores = tile;
    for (int key = keys.begin; key < keys.end; ++key) {
      scores.set(key, row, change(scores.get(key, row), key));
    }
  }

  void cap(const Panel& panel, Interval keys, float limit) const {
    for_each_vector(panel, [&](int row) {
      update(row, {0, keys.size()}, [&](Floats scores, int key) {
        const Floats ratio = tanh(scores / limit);
        cap_slopes.set(key, row, 1 - ratio * ratio);
        return ratio * limit;
      });
    });
  }

  void add_bias(const Unit& unit, const Panel& panel, Interval keys) const {
    pack_transposed<Float32Format>(bias_, unit.bias_rows(problem_.bias, panel, keys));
    const bool hides = problem_.bias.dtype == DType::kBool;
    for_each_vector(panel, [&](int row) {
      update(row, {0, keys.size()}, [&](Floats scores, int key) {
        const Floats bias = bias_.get(key, row);
        if (hides) return bias != 0 ? scores : splat(-kInfinity);
        return scores + bias;
      });
    });
  }

  void add_alibi(const Unit& unit, const Panel& panel, Interval keys) const {
    const float* of_head =
        unit.parts.alibi + static_cast<i64>(unit.sequence) * unit.parts.alibi_stride;
    for_each_vector(panel, [&](int row) {
      Floats slopes{};
      for (int lane = 0; lane < kLanes; ++lane) slopes[lane] = of_head[panel.head[row + lane]];
      const Ints positions = load<Ints>(panel.query + row) + (unit.band.offset() - keys.begin);
      update(row, {0, keys.size()}, [&](Floats scores, int key) {
        return multiply_add(-slopes, magnitude(to<Floats>(positions - key)), scores);
      });
    });
  }

  void hide_outside_band(const Unit& unit, const Panel& panel, Interval keys) const {
    PerRow<int> begins, ends;
    for (int row = 0; row < round_up(panel.rows, kLanes); ++row) {
      const Interval seen = unit.band.keys_of(panel.query[row]);
      begins[row] = seen.begin - keys.begin;
      ends[row] = seen.end - keys.begin;
    }
    for_each_vector(panel, [&](int row) {
      const auto begin = load<Ints>(begins + row), end = load<Ints>(ends + row);
      update(row, {0, lesser(panel.clear.begin, keys.end) - keys.begin},
             [&](Floats scores, int key) { return begin <= key ? scores : splat(-kInfinity); });
      update(row, {greater(panel.clear.end - keys.begin, 0), keys.size()},
             [&](Floats scores, int key) { return end > key ? scores : splat(-kInfinity); });
    });
  }

  void hide_outside_pattern(const PatternTable& pattern, const Panel& panel, Sight sight) const {
    const int first = sight.keys.begin % kPatternBlock;
    for_each_vector(panel, [&](int row) {
      u32 words[kPatternWords][kLanes];
      for (int lane = 0; lane < kLanes; ++lane) {
        const u32* line = pattern.line_bits(Side::kQueries, sight.partial, panel.query[row + lane]);
        for (int word = 0; word < kPatternWords; ++word) words[word][lane] = line[word];
      }
      update(row, {0, sight.keys.size()}, [&](Floats scores, int key) {
        const int column = (first + key) & (kPatternBlock - 1);
        const Words seen = load<Words>(words[pattern_word(column)]) & 1U << pattern_bit(column);
        return seen != 0 ? scores : splat(-kInfinity);
      });
    });
  }

  const AttentionProblem& problem_;
  const Tile bias_;
};

}  // namespace warploom::cpu::WARPLOOM_ISA
