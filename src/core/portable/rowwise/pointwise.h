#pragma once

#include "core/portable/rowwise/problem.h"

namespace warploom {

template <class Row, class Place>
WARPLOOM_INLINE auto activate_biased(const Row& row, const Place& at) {
  const auto x = at.read(kX);
  return row.activate(row.has(kBias) ? x + at.read(kBias) : x);
}

template <class Row, class Place, class Value>
WARPLOOM_INLINE Value dropped(const Row& row, const Place& at, Value value) {
  if (!row.variant().dropout) return value;
  const DropoutRate rate = row.problem().dropout;
  return value * (at.random_bits() < rate.threshold ? Value{} : Value{} + rate.keep_scale);
}

/// kOut = dropout(activation(kX + kBias))
template <class Row>
WARPLOOM_INLINE void bias_activation(Row& row) {
  row.load();
  row.produce([&](auto& at) { at.write(kOut, dropped(row, at, activate_biased(row, at).value)); });
}

template <class Row>
WARPLOOM_INLINE void bias_activation_gradient(Row& row) {
  row.load();
  row.produce([&](auto& at) {
    auto dx = dropped(row, at, at.read(kGrad));
    if (row.has(kX)) dx *= activate_biased(row, at).slope;
    if (row.has(kOutX)) at.write(kOutX, dx);
    if (row.has(kBiasGrad)) at.add_to(kBiasGrad, dx);
  });
}

/// kOut = activation(kX) kY
template <class Row>
WARPLOOM_INLINE void gate(Row& row) {
  row.load();
  row.produce([&](auto& at) { at.write(kOut, row.activate(at.read(kX)).value * at.read(kY)); });
}

template <class Row>
WARPLOOM_INLINE void gate_gradient(Row& row) {
  row.load();
  row.produce([&](auto& at) {
    const auto gate = row.activate(at.read(kX));
    const auto y = at.read(kY), gradient = at.read(kGrad);
    at.write(kOutX, gradient * y * gate.slope);
    at.write(kOutY, gradient * gate.value);
    if (row.has(kOut)) at.write(kOut, gate.value * y);
  });
}

}  // namespace warploom
