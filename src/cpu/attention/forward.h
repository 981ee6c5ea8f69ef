#pragma once

#include "cpu/attention/dropout.h"
#include "cpu/attention/kernels.h"
#include "cpu/attention/scores.h"
#include "cpu/attention/softmax.h"

namespace warploom::cpu::WARPLOOM_ISA {

/// The forward pass of one block, with PackedProducts or DirectProducts.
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
      : products_(problem, arena, prefetcher_),
        scores_(problem, arena),
        dropout_(problem.parts, arena),
        states_(arena.take<State>(panels)) {
    for (int i = 0; i < panels; ++i) {
      const auto held = products_.take(arena);
      if (states_ != nullptr) states_[i].held = held;
    }
  }

  void run(const ForwardCall& call, const Block& block) {
    const Unit unit(call.problem, block);
    unit_ = &unit;
    for (int i = 0; i < block.panels; ++i) {
      State& state = states_[i];
      unit.describe(state.panel, block.first_panel + i);
      state.softmax.start(state.panel, unit.parts.sinks);
      products_.start(state.held, unit.query_rows(call.problem.q, state.panel));
    }
    walk(*this, unit, states_, block.panels, Products::kPrefetches ? &prefetcher_ : nullptr);
    for (int i = 0; i < block.panels; ++i) write(call.result, states_[i]);
  }

  void enter(Interval keys) { products_.enter(*unit_, keys); }

  void attend(State& state) const {
    const Panel& panel = state.panel;
    const Interval keys = state.sight.keys;
    products_.score(scores_.tile, state.held, panel, keys);
    scores_.complete(*unit_, panel, state.sight);
    state.softmax.template update<typename Products::Format>(scores_.tile, panel, keys.size(),
                                                             dropout_.factors(*unit_, panel, keys));
    products_.accumulate(state.held, scores_.tile, panel, keys, state.softmax.corrections());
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

  Prefetcher prefetcher_;
  Products products_;
  const Scores scores_;
  const DropoutMask dropout_;
  State* const states_;
  const Unit* unit_ = nullptr;
};

}  // namespace warploom::cpu::WARPLOOM_ISA
