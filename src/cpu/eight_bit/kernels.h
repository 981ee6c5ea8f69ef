#pragma once

#include <cstddef>

#include "core/eight_bit_types.h"

namespace warploom::cpu {

/// A product in one instruction set's way. Operands are first copied to the form that its dot
/// product takes: x once, and the weight a few rows at a time.
struct EightBitProduct {
  static constexpr int kWeightRows = 4;  ///< That are prepared together.

  /// The room that a prepared row needs.
  i64 (*row_bytes)(int depth);
  void (*prepare_x)(const eight_bit::ProductProblem& problem, Interval rows, std::byte* prepared);

  struct Task {
    DType out_dtype;
    Interval rows, outputs;
    const std::byte* x;  ///< All its prepared rows.
    std::byte* scratch;  ///< Room for kWeightRows more.
  };
  void (*multiply)(const eight_bit::ProductProblem& problem, const Task& task);
};

/// The kernels of one instruction set.
struct EightBitKernels {
  void (*quantize)(const eight_bit::QuantizeProblem& problem, DType floats, bool float8,
                   Interval rows);
  EightBitProduct int8, float8;
};

}  // namespace warploom::cpu
