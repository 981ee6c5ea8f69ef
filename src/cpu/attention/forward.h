#pragma once

#include "cpu/attention/dropout.h"
#include "cpu/attention/kernels.h"
#include "cpu/attention/scores.h"
#include "cpu/attention/softmax.h"

namespace warploom::cpu::WARPLOOM_ISA {

/// The two products of the forward pass, over packed keys and values that a block's panels share.
template <class Operands>
class PackedProducts {
 public:
  using Format = Operands;

  /// What a panel keeps, both transposed.
  struct Held {
    Tile q, out;
  };

  PackedProducts(const AttentionProblem& problem, Arena& arena)
      : problem_(problem),
        head_size_(problem.head_size()),
        value_size_(problem.value_size()),
        k_(Tile::take(arena, kTileKeys, Tile::stride_for(ceil_div(head_size_, Format::kDepth)))),
        v_(Tile::take(arena, kTileKeys, Tile::stride_for(value_size_))) {}

  Held take(Arena& arena) const {
    return {take_panel_tile(arena, transposed_height<Format>(head_size_)),
            take_panel_tile(arena, transposed_height(value_size_))};
  }

  void start(Held held, const Rows& q) const {
    pack_transposed<Format>(held.q, q);
    held.out.clear(value_size_);
  }

  void enter(const Unit& unit, Interval keys) {
    first_key_ = keys.begin;
    pack_along<Format>(k_, unit.key_rows(problem_.k, keys));
    pack_down<Format>(v_, unit.key_rows(problem_.v, keys));
  }

  void score(Tile scores, Held held, int rows, Interval keys) const {
    multiply<Format>(scores, plain(k_.from_row(keys.begin - first_key_)), held.q,
                     {keys.size(), rows, head_size_}, assign(problem_.parts.scale));
  }

  void accumulate(Held held, Tile weights, int rows, Interval keys, const float* shrink) const {
    const Tile values = v_.from_row((keys.begin - first_key_) / Format::kDepth);
    multiply<Format>(held.out, transposed(values), weights, {value_size_, rows, keys.size()},
                     rescale_and_add(shrink));
  }

  /// The weighted sums of values, [row][column]. Overwrites the packed values.
  Tile finish(Held held, int rows) const {
    transpose(v_, held.out, value_size_, rows);
    return v_;
  }

 private:
  const AttentionProblem& problem_;
  const int head_size_, value_size_;
  const Tile k_, v_;
  int first_key_ = 0;
};

/// The forward pass of one block.
template <class Products>
class Forward {
 public:
  struct State {
    Panel panel;
    Sight sight;
    OnlineSoftmax softmax;
    typename Products::Held held;
  };

  Forward(const AttentionProblem& problem, int panels, Arena& arena)
      : products_(problem, arena),
        scores_(problem, arena),
        dropout_(problem.parts, arena),
        states_(arena.take<State>(panels)) {
    for (int i = 0; i < panels; ++i) {
      const auto held = products_.take(arena);
      if (states_ != nullptr) states_[i].held = held;
    }
  }

  void run(const ForwardCall& call, const Block& block) {
    const Unit unit(call.problem.parts, block);
    unit_ = &unit;
    for (int i = 0; i < block.panels; ++i) {
      State& state = states_[i];
      unit.describe(state.panel, block.first_panel + i);
      state.softmax.start(state.panel, unit.parts.sinks);
      products_.start(state.held, unit.query_rows(call.problem.q, state.panel));
    }
    walk(*this, unit, states_, block.panels);
    for (int i = 0; i < block.panels; ++i) write(call.result, states_[i]);
  }

  void enter(Interval keys) { products_.enter(*unit_, keys); }

  void attend(State& state) const {
    const Panel& panel = state.panel;
    const Interval keys = state.sight.keys;
    products_.score(scores_.tile, state.held, panel.rows, keys);
    scores_.complete(*unit_, panel, state.sight);
    state.softmax.template update<typename Products::Format>(scores_.tile, panel, keys.size(),
                                                             dropout_.factors(*unit_, panel, keys));
    products_.accumulate(state.held, scores_.tile, panel.rows, keys, state.softmax.corrections());
  }

  void leave() const {}

 private:
  void write(const AttentionResult& result, const State& state) const {
    const Panel& panel = state.panel;
    const OnlineSoftmax::Totals totals = state.softmax.finish(panel);
    unpack(unit_->query_rows(result.out, panel), products_.finish(state.held, panel.rows),
           [&](int row) { return totals.inverse_sum[row]; });
    const auto scatter = [&](const TensorView& target, const float* values) {
      for (int row = 0; target && row < panel.rows; ++row) {
        target.as<float>()[unit_->lse_index(panel, row)] = values[row];
      }
    };
    scatter(result.lse, totals.lse);
    scatter(result.lse_residual, totals.lse_residual);
  }

  Products products_;
  const Scores scores_;
  const DropoutMask dropout_;
  State* const states_;
  const Unit* unit_ = nullptr;
};

}  // namespace warploom::cpu::WARPLOOM_ISA
