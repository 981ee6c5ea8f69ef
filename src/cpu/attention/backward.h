#pragma once

#include "cpu/attention/dropout.h"
#include "cpu/attention/kernels.h"
#include "cpu/attention/scores.h"
#include "cpu/attention/softmax_gradient.h"

namespace warploom::cpu::WARPLOOM_ISA {

/// The float32 sums for the gradients of a unit's keys and values, [key][column].
struct KeySums {
  KeySums(const AttentionProblem& problem, int keys, Arena& arena)
      : d_k(Tile::take(arena, keys, round_up(problem.head_size(), kLanes))),
        d_v(Tile::take(arena, keys, round_up(problem.value_size(), kLanes))) {}

  Tile d_k, d_v;
};

/// The backward pass of one block: five products for each panel and tile of keys. The panels keep
/// their own gradient, and add to the unit's KeySums when it is the block's turn.
template <class Format>
class Backward {
 public:
  struct Held {
    Tile q_transposed, d_out_transposed, d_q_transposed;
    Tile q, d_out;  ///< As words down the rows.
  };
  struct State {
    Panel panel;
    Sight sight;
    RowStatistics statistics;
    Held held;
  };

  Backward(const AttentionProblem& problem, int panels, Arena& arena)
      : problem_(problem),
        head_size_(problem.head_size()),
        value_size_(problem.value_size()),
        scores_(problem, arena),
        dropout_(problem.parts, arena),
        d_along_(take_panel_tile(arena, kTileKeys)),
        d_down_(kDepth > 1 ? take_panel_tile(arena, kTileKeys / kDepth) : d_along_),
        d_bias_(take_panel_tile(arena, problem.bias ? kTileKeys : 0)),
        k_(Tile::take(arena, kTileKeys, Tile::stride_for(ceil_div(head_size_, kDepth)))),
        k_down_(kDepth > 1 ? Tile::take(arena, kTileKeys / kDepth, Tile::stride_for(head_size_))
                           : k_),
        v_(Tile::take(arena, kTileKeys, Tile::stride_for(ceil_div(value_size_, kDepth)))),
        out_transposed_(take_panel_tile(arena, transposed_height<Format>(value_size_))),
        by_row_(Tile::take(arena, kPanelRows, Tile::stride_for(greater(head_size_, kTileKeys)))),
        states_(arena.take<State>(panels)) {
    for (int i = 0; i < panels; ++i) {
      const Held held{take_panel_tile(arena, transposed_height<Format>(head_size_)),
                      take_panel_tile(arena, transposed_height<Format>(value_size_)),
                      take_panel_tile(arena, transposed_height(head_size_)),
                      Tile::take(arena, kPanelRows / kDepth, round_up(head_size_, kLanes)),
                      Tile::take(arena, kPanelRows / kDepth, round_up(value_size_, kLanes))};
      if (states_ != nullptr) states_[i].held = held;
    }
  }

  void run(const BackwardCall& call, const Block& block, const KeySums& sums, Turn& turn) {
    const Unit unit(problem_, block);
    run_ = {&call.gradients, &unit, &sums, &turn};
    for (int i = 0; i < block.panels; ++i) {
      unit.describe(states_[i].panel, block.first_panel + i);
      start(call, states_[i]);
    }
    // A bias that is broadcast along the keys has one gradient for all tiles.
    const TensorView& d_bias = call.gradients.bias;
    if (block.starts_unit() || (d_bias && d_bias.shape[3] == 1)) turn.await_end();
    if (block.starts_unit()) {
      sums.d_k.clear(unit.keys.length);
      sums.d_v.clear(unit.keys.length);
    }

    walk(*this, unit, states_, block.panels, &prefetcher_);

    for (int i = 0; i < block.panels; ++i) {
      const Panel& panel = states_[i].panel;
      transpose(by_row_, states_[i].held.d_q_transposed, head_size_, panel.rows);
      unpack(unit.query_rows(call.gradients.q, panel), by_row_, unit.parts.scale);
    }
    if (block.ends_unit) {
      turn.await_end();
      write_keys(call.gradients.k, sums.d_k, unit.parts.scale);
      write_keys(call.gradients.v, sums.d_v, 1);
    }
  }

  void enter(Interval keys) {
    tile_ = keys;
    const Rows k = run_.unit->key_rows(problem_.k, keys);
    pack_along<Format>(k_, k);
    if constexpr (kDepth > 1) pack_down<Format>(k_down_, k);
    pack_along<Format>(v_, run_.unit->key_rows(problem_.v, keys));
    run_.turn->await(keys.end);
  }

  void attend(const State& state) {
    const Held& held = state.held;
    const Interval keys = state.sight.keys;
    const int rows = state.panel.rows, count = keys.size(), skipped = keys.begin - tile_.begin;

    multiply<Format>(scores_.tile, plain(k_.from_row(skipped)), held.q_transposed,
                     {count, rows, head_size_}, assign(problem_.parts.scale), &prefetcher_);
    scores_.complete(*run_.unit, state.panel, state.sight);
    multiply<Format>(d_along_, plain(v_.from_row(skipped)), held.d_out_transposed,
                     {count, rows, value_size_}, assign(), &prefetcher_);
    differentiate(state);
    multiply<Format>(run_.sums->d_v.from_row(keys.begin), plain(scores_.tile), held.d_out,
                     {count, value_size_, rows}, add(), &prefetcher_);
    multiply<Format>(run_.sums->d_k.from_row(keys.begin), plain(d_along_), held.q,
                     {count, head_size_, rows}, add(), &prefetcher_);
    multiply<Format>(held.d_q_transposed, transposed(k_down_.from_row(skipped / kDepth)), d_down_,
                     {head_size_, rows, count}, add(), &prefetcher_);
  }

  void leave() const { run_.turn->release(tile_.end); }

 private:
  static constexpr int kDepth = Format::kDepth;

  void start(const BackwardCall& call, State& state) const {
    const Unit& unit = *run_.unit;
    const Rows q = unit.query_rows(problem_.q, state.panel);
    const Rows d_out = unit.query_rows(call.gradients.out, state.panel);
    pack_down<Format>(state.held.q, q);
    pack_transposed<Format>(state.held.q_transposed, q);
    pack_down<Format>(state.held.d_out, d_out);
    pack_transposed<Format>(state.held.d_out_transposed, d_out);
    state.held.d_q_transposed.clear(head_size_);

    state.statistics = {};
    sum_deltas(unit.query_rows(call.result.out, state.panel), state);
    read_lse(call, state.panel, state.statistics);
    if (call.sink_terms != nullptr) write_sink_terms(call.sink_terms, state);
  }

  /// Sums in the order of the weights' gradients. So where one key has all the weight, the two
  /// cancel exactly, and huge logits magnify no rounding error.
  void sum_deltas(const Rows& out, State& state) const {
    pack_transposed<Format>(out_transposed_, out);
    for_each_vector(state.panel, [&](int row) {
      Floats sum{};
      for (int word = 0; word < ceil_div(value_size_, kDepth); ++word) {
        sum = Format::accumulate(sum, out_transposed_.get(word, row),
                                 state.held.d_out_transposed.get(word, row));
      }
      store(state.statistics.delta + row, sum);
    });
  }

  void read_lse(const BackwardCall& call, const Panel& panel, RowStatistics& statistics) const {
    for (int row = 0; row < kPanelRows; ++row) {
      const auto read = [&](const TensorView& tensor) {
        return tensor ? tensor.as<float>()[run_.unit->lse_index(panel, row)] : 0;
      };
      if (row >= panel.rows || read(call.result.lse) == -kInfinity) {
        statistics.lse[row] = kInfinity;
        statistics.delta[row] = 0;
      } else {
        statistics.lse[row] = read(call.result.lse);
        statistics.lse_residual[row] = read(call.result.lse_residual);
        statistics.delta[row] -= read(call.gradients.lse);
      }
    }
  }

  /// A sink's value is zero, and so is the gradient of its weight.
  void write_sink_terms(float* terms, const State& state) const {
    const Panel& panel = state.panel;
    for (int row = 0; row < panel.rows; ++row) {
      const Floats sink = splat(problem_.parts.sinks[panel.head[row]]);
      const float weight = state.statistics.weights(sink, row / kLanes * kLanes)[row % kLanes];
      terms[run_.unit->lse_index(panel, row)] = -weight * state.statistics.delta[row];
    }
  }

  void differentiate(const State& state) const {
    const Panel& panel = state.panel;
    const Interval keys = state.sight.keys;
    const TensorView& d_bias = run_.gradients->bias;
    const GradientTiles tiles{
        .weights = scores_.tile,
        .d_along = d_along_,
        .d_down = d_down_,
        .dropout = dropout_.factors(*run_.unit, panel, keys),
        .cap_slopes = problem_.parts.softcap != 0 ? scores_.cap_slopes : Tile{},
        .d_bias = d_bias ? d_bias_ : Tile{}};
    if (tiles.dropout.data == nullptr && tiles.cap_slopes.data == nullptr && !d_bias) {
      return softmax_gradient<Format, false>(tiles, state.statistics, panel.rows, keys.size());
    }
    softmax_gradient<Format, true>(tiles, state.statistics, panel.rows, keys.size());
    if (d_bias) add_bias_gradient(run_.unit->bias_rows(d_bias, panel, keys));
  }

  void add_bias_gradient(Rows target) const {
    if (target.step == 0) {
      for (int row = 0; row < target.count; row += kLanes) {
        Floats sum{};
        for (int key = 0; key < target.width; ++key) sum += d_bias_.get(key, row);
        d_bias_.set(0, row, sum);
      }
      target.width = 1;
    }
    transpose(by_row_, d_bias_, target.width, target.count);
    add_to(target, by_row_, 1);
  }

  void write_keys(const TensorView& gradient, Tile sums, float scale) const {
    const int keys = run_.unit->keys.length;
    for (int first = 0; first < keys; first += kTileKeys) {
      const Rows rows = run_.unit->key_rows(gradient, {first, lesser(first + kTileKeys, keys)});
      if (problem_.may_share_keys()) {
        add_to(rows, sums.from_row(first), scale);
      } else {
        unpack(rows, sums.from_row(first), scale);
      }
    }
  }

  const AttentionProblem& problem_;
  const int head_size_, value_size_;
  const Scores scores_;
  const DropoutMask dropout_;
  const Tile d_along_, d_down_, d_bias_;
  const Tile k_, k_down_, v_, out_transposed_;
  const Tile by_row_;  ///< A panel's tile, transposed back on its way out.
  State* const states_;

  struct {
    const AttentionGradients* gradients;
    const Unit* unit;
    const KeySums* sums;
    Turn* turn;
  } run_{};
  Interval tile_{};
  Prefetcher prefetcher_;
};

}  // namespace warploom::cpu::WARPLOOM_ISA
