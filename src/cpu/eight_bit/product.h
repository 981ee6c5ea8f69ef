#pragma once

// Both operands have the depth along their rows, so each result is a dot product of two rows. A
// tile of results keeps a vector of sums for each, and adds up their lanes at the end.

#include "cpu/eight_bit/dots.h"
#include "cpu/eight_bit/kernels.h"

namespace warploom::cpu::WARPLOOM_ISA {

template <class Dot>
class EightBitTiles {
  using Problem = eight_bit::ProductProblem;
  using Task = EightBitProduct::Task;
  using Sums = typename Dot::Sums;

  static constexpr int kOutputs = EightBitProduct::kWeightRows;
  static constexpr int kRows = kLanes == 16 ? 4 : 2;  ///< As many as the registers hold.
  /// Integer sums move to floats after so many vectors, before they could overflow.
  static constexpr int kStretch = eight_bit::kLongestExactSum / Dot::kCodes;

 public:
  static constexpr EightBitProduct product() { return {row_bytes, prepare_x, multiply}; }

 private:
  WARPLOOM_INLINE static int count_vectors(int depth) { return ceil_div(depth, Dot::kCodes); }

  /// A row's vectors are followed by one for each stretch, from which its sums start. That takes
  /// the weight's offset out again.
  static i64 row_bytes(int depth) {
    const int vectors = count_vectors(depth);
    return round_up(i64{sizeof(Words)} * (vectors + vectors / kStretch + 1), 64);
  }

  static void prepare_row(const eight_bit::Codes& from, int row, int depth, u32 offset, Words* to) {
    const u8* codes = from.data + row * from.row_stride;
    const int whole = from.column_stride == 1 ? depth / Dot::kCodes : 0;
    const u32 flipped = offset * 0x01010101;
    for (int i = 0; i < whole; ++i) to[i] = Dot::prepare(codes + i64{i} * Dot::kCodes) ^ flipped;
    for (int i = whole; i < count_vectors(depth); ++i) {
      const int first = i * Dot::kCodes;
      u8 gathered[Dot::kCodes] = {};
      for (int j = 0; j < lesser(+Dot::kCodes, depth - first); ++j)
        gathered[j] = codes[(first + j) * from.column_stride];
      to[i] = Dot::prepare(gathered) ^ flipped;
    }
  }

  static void prepare_x(const Problem& problem, Interval rows, std::byte* prepared) {
    const int vectors = count_vectors(problem.depth);
    for (int row = rows.begin; row < rows.end; ++row) {
      auto* to = reinterpret_cast<Words*>(prepared + row * row_bytes(problem.depth));
      prepare_row(problem.x, row, problem.depth, 0, to);
      for (int first = 0; first < vectors; first += kStretch) {
        Sums excess{};
        for (int i = first; Dot::kWeightOffset != 0 && i < lesser(first + kStretch, vectors); ++i) {
          excess = Dot::add_products(excess, Words{} + Dot::kWeightOffset * 0x01010101U, to[i]);
        }
        to[vectors + first / kStretch] = as<Words>(-excess);
      }
    }
  }

  /// Prepared rows, `stride` vectors apart.
  struct Operands {
    const Words *weight, *x;
    i64 stride;
    int vectors;
  };

  /// Adds to totals[row * kOutputs + output].
  template <int kUsedRows>
  WARPLOOM_INLINE static void add_stretch(const Operands& of, int first, float* totals) {
    constexpr int kCount = kUsedRows * kOutputs, kAtOnce = lesser(kCount, kLanes);
    Sums sums[kCount];
    WARPLOOM_UNROLL
    for (int i = 0; i < kCount; ++i)
      sums[i] = as<Sums>(of.x[i / kOutputs * of.stride + of.vectors + first / kStretch]);
    const int end = lesser(first + kStretch, of.vectors);
    for (int step = first; step < end; ++step) {
      WARPLOOM_UNROLL
      for (int i = 0; i < kCount; ++i) {
        sums[i] = Dot::add_products(sums[i], of.weight[i % kOutputs * of.stride + step],
                                    of.x[i / kOutputs * of.stride + step]);
      }
    }
    WARPLOOM_UNROLL
    for (int done = 0; done < kCount; done += kLanes) {
      Square square = {};
      WARPLOOM_UNROLL
      for (int i = 0; i < kAtOnce; ++i) square[i] = to<Floats>(sums[done + i]);
      store(totals + done, load(totals + done) + row_sums(square));
    }
  }

  template <int kUsedRows>
  [[gnu::noinline]] static void add_tile(const Operands& of, float* totals) {
    for (int first = 0; first < of.vectors; first += kStretch)
      add_stretch<kUsedRows>(of, first, totals);
  }

  template <class Element>
  static void multiply_outputs(const Problem& problem, const Task& task, int first) {
    using Stored = typename Element::Stored;
    constexpr int kTile = round_up(kRows * kOutputs, kLanes);
    const i64 stride = row_bytes(problem.depth) / i64{sizeof(Words)};
    const int outputs = lesser(kOutputs, task.outputs.end - first);
    auto* weight = reinterpret_cast<Words*>(task.scratch);
    float output_scales[kTile];
    Stored biases[kTile] = {};
    for (int i = 0; i < kTile; ++i) {
      const int output = first + lesser(i % kOutputs, outputs - 1);
      if (i < kOutputs)
        prepare_row(problem.weight, output, problem.depth, Dot::kWeightOffset, weight + i * stride);
      output_scales[i] = problem.weight.scales[output];
      if (problem.bias != nullptr) biases[i] = static_cast<const Stored*>(problem.bias)[output];
    }

    for (int row = task.rows.begin; row < task.rows.end;) {
      const int rows = task.rows.end - row >= kRows ? kRows : 1;
      const Operands of{weight, reinterpret_cast<const Words*>(task.x) + row * stride, stride,
                        count_vectors(problem.depth)};
      float totals[kTile] = {};
      rows == kRows ? add_tile<kRows>(of, totals) : add_tile<1>(of, totals);

      Stored results[kTile];
      for (int i = 0; i < kTile; i += kLanes) {
        Floats row_scales{};
        for (int own = 0; own < rows; ++own) {
          row_scales = (lane_indices() + i) / kOutputs == u32(own)
                           ? splat(problem.x.scales[row + own])
                           : row_scales;
        }
        Element::write(results + i, load(totals + i) * row_scales * load(output_scales + i) +
                                        Element::read(biases + i));
      }
      for (int own = 0; own < rows; ++own, ++row) {
        Stored* out = static_cast<Stored*>(problem.out) + i64{row} * problem.weight.rows + first;
        if (outputs == kOutputs) [[likely]] {
          std::memcpy(out, results + own * kOutputs, kOutputs * sizeof(Stored));
        } else {
          std::memcpy(out, results + own * kOutputs, outputs * sizeof(Stored));
        }
      }
    }
  }

  static void multiply(const Problem& problem, const Task& task) {
    visit_element(task.out_dtype, [&]<class Element>(Element) {
      for (int first = task.outputs.begin; first < task.outputs.end; first += kOutputs)
        multiply_outputs<Element>(problem, task, first);
    });
  }
};

}  // namespace warploom::cpu::WARPLOOM_ISA
