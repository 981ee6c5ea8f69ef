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
  static constexpr u32 kWeightOffsets = Dot::kWeightOffset * 0x01010101U;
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

  static void prepare_row(const eight_bit::Codes& from, int row, int depth, u32 flipped,
                          Words* to) {
    const u8* codes = from.data + row * from.row_stride;
    const int whole = from.column_stride == 1 ? depth / Dot::kCodes : 0;
    for (int i = 0; i < whole; ++i) {
      __builtin_prefetch(codes + i64{i} * Dot::kCodes + kOutputs * from.row_stride, 0, 2);
      to[i] = Dot::prepare(codes + i64{i} * Dot::kCodes) ^ flipped;
    }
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
        for (int i = first; kWeightOffsets != 0 && i < lesser(first + kStretch, vectors); ++i) {
          excess = Dot::add_products(excess, Words{} + kWeightOffsets, to[i]);
        }
        to[vectors + first / kStretch] = as<Words>(-excess);
      }
    }
  }

  /// Prepared rows, `stride` vectors apart.
  struct PreparedRows {
    const Words* first;
    i64 stride;

    WARPLOOM_INLINE Words at(int row, int step) const { return first[row * stride + step]; }
  };

  /// A single row of x uses each weight once, so they are prepared on the way.
  struct WeightsInPlace {
    const u8* rows[kOutputs];
    i64 to_next_tile;

    WARPLOOM_INLINE Words at(int row, int step) const {
      const u8* codes = rows[row] + i64{step} * Dot::kCodes;
      __builtin_prefetch(codes + to_next_tile, 0, 2);
      return Dot::prepare(codes) ^ kWeightOffsets;
    }
  };

  /// Adds to totals[row * kOutputs + output].
  template <int kUsedRows, class Weights>
  [[gnu::noinline]] static void add_tile(Weights weights, PreparedRows x, int vectors,
                                         float* totals) {
    constexpr int kCount = kUsedRows * kOutputs, kAtOnce = lesser(kCount, kLanes);
    for (int first = 0; first < vectors; first += kStretch) {
      Sums sums[kCount];
      WARPLOOM_UNROLL
      for (int i = 0; i < kCount; ++i)
        sums[i] = as<Sums>(x.at(i / kOutputs, vectors + first / kStretch));
      const int end = lesser(first + kStretch, vectors);
      int step = first;
      do {
        WARPLOOM_UNROLL
        for (int i = 0; i < kCount; ++i) {
          sums[i] =
              Dot::add_products(sums[i], weights.at(i % kOutputs, step), x.at(i / kOutputs, step));
        }
      } while (++step < end);
      WARPLOOM_UNROLL
      for (int done = 0; done < kCount; done += kLanes) {
        Square square = {};
        WARPLOOM_UNROLL
        for (int i = 0; i < kAtOnce; ++i) square[i] = to<Floats>(sums[done + i]);
        store(totals + done, load(totals + done) + row_sums(square));
      }
    }
  }

  /// Scales and stores the tiles of kOutputs outputs. Those past the end repeat the last.
  template <class Element>
  class Results {
    using Stored = typename Element::Stored;

   public:
    WARPLOOM_INLINE Results(const Problem& problem, int first)
        : problem_(problem), first_(first), count_(lesser(kOutputs, problem.weight.rows - first)) {
      for (int i = 0; i < kLanes; ++i) {
        scales_[i] = problem.weight.scales[output(i % kOutputs)];
        if (problem.bias != nullptr)
          biases_[i] = static_cast<const Stored*>(problem.bias)[output(i % kOutputs)];
      }
    }

    WARPLOOM_INLINE int output(int i) const { return first_ + lesser(i, count_ - 1); }

    template <int kUsedRows, class Weights>
    WARPLOOM_INLINE void compute(Weights weights, PreparedRows x, int row) const {
      constexpr int kSize = round_up(kUsedRows * kOutputs, kLanes);
      float totals[kSize] = {};
      add_tile<kUsedRows>(weights, {x.first + row * x.stride, x.stride},
                          count_vectors(problem_.depth), totals);
      Stored results[kSize];
      for (int i = 0; i < kSize; i += kLanes) {
        Floats row_scales{};
        for (u32 own = 0; own < kUsedRows; ++own) {
          row_scales = (lane_indices() + i) / kOutputs == own ? splat(problem_.x.scales[row + own])
                                                              : row_scales;
        }
        Element::write(results + i,
                       load(totals + i) * row_scales * load(scales_) + Element::read(biases_));
      }
      for (int own = 0; own < kUsedRows; ++own) {
        Stored* out =
            static_cast<Stored*>(problem_.out) + i64{row + own} * problem_.weight.rows + first_;
        if (count_ == kOutputs) [[likely]] {
          std::memcpy(out, results + own * kOutputs, kOutputs * sizeof(Stored));
        } else {
          std::memcpy(out, results + own * kOutputs, count_ * sizeof(Stored));
        }
      }
    }

   private:
    const Problem& problem_;
    int first_, count_;
    float scales_[kLanes];
    Stored biases_[kLanes] = {};
  };

  template <class Element>
  static void multiply_outputs(const Problem& problem, const Task& task, int first) {
    const Results<Element> results(problem, first);
    const eight_bit::Codes& codes = problem.weight;
    const PreparedRows x{reinterpret_cast<const Words*>(task.x),
                         row_bytes(problem.depth) / i64{sizeof(Words)}};
    int row = task.rows.begin;
    if (task.rows.size() == 1 && codes.column_stride == 1 && problem.depth % Dot::kCodes == 0) {
      WeightsInPlace weights{{}, kOutputs * codes.row_stride};
      for (int i = 0; i < kOutputs; ++i)
        weights.rows[i] = codes.data + results.output(i) * codes.row_stride;
      return results.template compute<1>(weights, x, row);
    }
    auto* scratch = reinterpret_cast<Words*>(task.scratch);
    for (int i = 0; i < kOutputs; ++i)
      prepare_row(codes, results.output(i), problem.depth, kWeightOffsets, scratch + i * x.stride);
    const PreparedRows weights{scratch, x.stride};
    for (; row + kRows <= task.rows.end; row += kRows)
      results.template compute<kRows>(weights, x, row);
    for (; row < task.rows.end; ++row) results.template compute<1>(weights, x, row);
  }

  static void multiply(const Problem& problem, const Task& task) {
    visit_element(task.out_dtype, [&]<class Element>(Element) {
      for (int first = task.outputs.begin; first < task.outputs.end; first += kOutputs)
        multiply_outputs<Element>(problem, task, first);
    });
  }
};

}  // namespace warploom::cpu::WARPLOOM_ISA
