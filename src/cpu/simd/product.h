#pragma once

#include "cpu/simd/elements.h"
#include "cpu/simd/math.h"
#include "cpu/simd/prefetch.h"
#include "cpu/simd/tile.h"

namespace warploom::cpu::WARPLOOM_ISA {

// A format says what a 32-bit word of a product's operands holds: kDepth elements that are adjacent
// along the axis that is summed. Sums are float32 in every format.

struct Float32Format {
  using Element = Float32;
  static constexpr int kDepth = 1;
  static constexpr Precision kPrecision = Precision::kFloat32;

  static WARPLOOM_INLINE Floats accumulate(Floats sum, Floats a, Floats b) {
    return multiply_add(a, b, sum);
  }
  /// The words of kDepth vectors that follow one another in a row.
  static WARPLOOM_INLINE Floats join_along(const Floats (&parts)[kDepth]) { return parts[0]; }
  /// The words of kDepth vectors that lie one above the other.
  static WARPLOOM_INLINE Floats join_down(const Floats (&parts)[kDepth]) { return parts[0]; }
};

#ifdef WARPLOOM_FOR_AVX512_BF16
struct BFloat16Format {
  using Element = BFloat16;
  static constexpr int kDepth = 2;
  static constexpr Precision kPrecision = Precision::kHalf;

  static WARPLOOM_INLINE Floats accumulate(Floats sum, Floats a, Floats b) {
    return _mm512_dpbf16_ps(sum, as<__m512bh>(a), as<__m512bh>(b));
  }
  static WARPLOOM_INLINE Floats join_along(const Floats (&parts)[kDepth]) {
    return as<Floats>(_mm512_cvtne2ps_pbh(parts[1], parts[0]));
  }
  static WARPLOOM_INLINE Floats join_down(const Floats (&parts)[kDepth]) {
    using Elements = u16 __attribute__((vector_size(sizeof(Floats))));
    const auto along = as<Elements>(join_along(parts));
    return as<Floats>(shuffle(along, along, [](int i) { return i / 2 + i % 2 * kLanes; }));
  }
};
#else
/// Without dot products, bfloat16 is widened when it is packed.
using BFloat16Format = Float32Format;
#endif

/// The left operand. Its words are broadcast one by one, so it may lie either way.
struct Factor {
  const float* data;
  i64 row_stride, depth_stride;
};
inline Factor plain(Tile tile) { return {tile.data, tile.stride, 1}; }
inline Factor transposed(Tile tile) { return {tile.data, 1, tile.stride}; }

/// In elements. Columns are rounded up to whole vectors, and the depth to whole words.
struct Extents {
  int rows, columns, depth;
};

/// How a product meets what its target holds.
struct Epilogue {
  enum class Kind : u8 { kAssign, kAdd, kRescaleAndAdd };
  Kind kind;
  float scale;
  const float* column_factors;
};
/// c = scale * a b
inline Epilogue assign(float scale = 1) { return {Epilogue::Kind::kAssign, scale, nullptr}; }
/// c = c + a b
inline Epilogue add() { return {Epilogue::Kind::kAdd, 1, nullptr}; }
/// c = c * factors + a b, with one factor for each column.
inline Epilogue rescale_and_add(const float* factors) {
  return {Epilogue::Kind::kRescaleAndAdd, 1, factors};
}

namespace detail {

// The block of sums fills 24 of 32 registers, or 12 of 16.
constexpr int kBlockRows = 6, kBlockVectors = kLanes == 16 ? 4 : 2;

struct Product {
  Tile c;
  Factor a;
  Tile b;
  Epilogue epilogue;
  int rows, vectors, words;
  Prefetcher* prefetcher;
};

/// The micro-kernel: kRows by kVectors sums stay in registers along the whole depth.
template <class Format, int kRows, int kVectors>
WARPLOOM_INLINE void multiply_block(const Product& product, int row, int column) {
  Floats sums[kRows][kVectors] = {};
  const float* a = product.a.data + row * product.a.row_stride;
  const float* b = product.b.at(0, column);
  for (int word = product.words; word > 0; --word) {
    Floats right[kVectors];
    WARPLOOM_UNROLL
    for (i64 j = 0; j < kVectors; ++j) right[j] = load(b + j * kLanes);
    WARPLOOM_UNROLL
    for (i64 i = 0; i < kRows; ++i) {
      const Floats left = splat(a[i * product.a.row_stride]);
      WARPLOOM_UNROLL
      for (int j = 0; j < kVectors; ++j)
        sums[i][j] = Format::accumulate(sums[i][j], left, right[j]);
    }
    a += product.a.depth_stride;
    b += product.b.stride;
  }

  const auto finish = [&](const auto& combine) __attribute__((always_inline)) {
    float* c = product.c.at(row, column);
    WARPLOOM_UNROLL
    for (int i = 0; i < kRows; ++i, c += product.c.stride) {
      WARPLOOM_UNROLL
      for (i64 j = 0; j < kVectors; ++j) {
        store(c + j * kLanes, combine(sums[i][j], c + j * kLanes, column + j * kLanes));
      }
    }
  };
  const Epilogue epilogue = product.epilogue;
  if (epilogue.kind == Epilogue::Kind::kAssign) {
    finish([&](Floats sum, const float*, i64) { return sum * epilogue.scale; });
  } else if (epilogue.kind == Epilogue::Kind::kAdd) {
    finish([&](Floats sum, const float* old, i64) { return sum + load(old); });
  } else {
    finish([&](Floats sum, const float* old, i64 at) {
      return multiply_add(load(old), load(epilogue.column_factors + at), sum);
    });
  }
}

/// One strip of columns, from `row` down, in ever shorter blocks.
template <class Format, int kRows, int kVectors>
[[gnu::noinline]] void multiply_strip(const Product& product, int row, int column) {
  // Two blocks of four rows hide more latency than one of six and one of two.
  const int end =
      kRows == kBlockRows && product.rows % kRows == 2 ? product.rows - 8 : product.rows;
  for (; row + kRows <= end; row += kRows) {
    if (product.prefetcher != nullptr) product.prefetcher->step();
    multiply_block<Format, kRows, kVectors>(product, row, column);
  }
  if constexpr (kRows > 1) {
    constexpr int kShorter = kRows > 4 ? 4 : kRows / 2;
    if (row < product.rows) multiply_strip<Format, kShorter, kVectors>(product, row, column);
  }
}

template <class Format, int kVectors = kBlockVectors>
WARPLOOM_INLINE void multiply_strips(const Product& product, int vector = 0) {
  for (; vector + kVectors <= product.vectors; vector += kVectors) {
    multiply_strip<Format, kBlockRows, kVectors>(product, 0, vector * kLanes);
  }
  if constexpr (kVectors > 1) multiply_strips<Format, kVectors - 1>(product, vector);
}

}  // namespace detail

/// The product of a [rows, depth] and b [depth, columns], into c. Each sum is taken in order of
/// depth, so its bits do not depend on the extents or on its place. Between blocks of sums, it
/// lets the prefetcher take a step.
template <class Format>
[[gnu::noinline]] void multiply(Tile c, Factor a, Tile b, Extents extents, Epilogue epilogue,
                                Prefetcher* prefetcher = nullptr) {
  detail::multiply_strips<Format>({c, a, b, epilogue, extents.rows,
                                   ceil_div(extents.columns, kLanes),
                                   ceil_div(extents.depth, Format::kDepth), prefetcher});
}

}  // namespace warploom::cpu::WARPLOOM_ISA
