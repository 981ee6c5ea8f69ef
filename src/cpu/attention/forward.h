#pragma once

#include "cpu/attention/dropout.h"
#include "cpu/attention/kernels.h"
#include "cpu/attention/scores.h"
#include "cpu/attention/softmax.h"

namespace warploom::cpu::WARPLOOM_ISA {

/// A thread's scratch memory in the forward pass. `Products` is PackedProducts or DirectProducts.
template <class Products>
struct ForwardTiles {
  struct State : Walker {
    OnlineSoftmax softmax;
    typename Products::Held held;
  };

  ForwardTiles(const AttentionProblem& problem, int panels, Arena& arena)
      : products(problem, arena),
        scores(problem, arena),
        dropout(problem.parts, arena),
        states(arena.take<State>(panels)) {
    for (int i = 0; i < panels; ++i) {
      const auto held = products.take(arena);
      if (states != nullptr) states[i].held = held;
    }
  }

  Products products;
  Scores scores;
  DropoutMask dropout;
  State* states;
};

/// The forward pass of one block.
template <class Products>
class Forward {
 public:
  using State = typename ForwardTiles<Products>::State;

  Forward(const ForwardCall& call, const Block& block, Arena scratch)
      : result_(call.result),
        block_(block),
        unit_(call.problem, block),
        tiles_(call.problem, block.panels, scratch) {}

  void run() {
    for (int i = 0; i < block_.panels; ++i) {
      State& state = tiles_.states[i];
      unit_.describe(state.panel, block_.first_panel + i);
      state.softmax.start(state.panel, unit_.parts.sinks);
      tiles_.products.start(state.held, unit_.query_rows(unit_.problem.q, state.panel));
    }
    walk(*this, unit_, tiles_.states, block_.panels, tiles_.products.prefetcher());
    for (int i = 0; i < block_.panels; ++i) write(tiles_.states[i]);
  }

  void enter(Interval keys) { tiles_.products.enter(unit_, keys); }

  void attend(State& state) {
    const Panel& panel = state.panel;
    const Interval keys = state.sight.keys;
    const Tile scores = tiles_.scores.tile;
    tiles_.products.score(scores, state.held, panel, keys);
    tiles_.scores.complete(unit_, panel, state.sight);
    state.softmax.template update<typename Products::Format>(
        scores, panel, keys.size(), tiles_.dropout.factors(unit_, panel, keys));
    tiles_.products.accumulate(state.held, scores, panel, keys, state.softmax.corrections());
  }

  void leave() const {}

 private:
  void write(const State& state) const {
    const Panel& panel = state.panel;
    const OnlineSoftmax::Totals totals = state.softmax.finish(panel);
    unpack(unit_.query_rows(result_.out, panel), tiles_.products.finish(state.held, panel.rows),
           [&](int row) { return totals.inverse_sum[row]; });
    const auto scatter = [&](const TensorView& target, const float* values) {
      if (!target) return;
      for (int row = 0; row < panel.rows; ++row) {
        target.as<float>()[unit_.lse_index(panel, row)] = values[row];
      }
    };
    scatter(result_.lse, totals.lse);
    scatter(result_.lse_residual, totals.lse_residual);
  }

  const AttentionResult& result_;
  const Block& block_;
  const Unit unit_;
  ForwardTiles<Products> tiles_;
};

}  // namespace warploom::cpu::WARPLOOM_ISA
