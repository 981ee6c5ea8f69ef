#pragma once

#include "cpu/simd/rows.h"
#include "cpu/simd/tile.h"

// Quantised elements. As in elements.h, each type reads kLanes adjacent ones as float32.

namespace warploom::cpu::WARPLOOM_ISA {

/// Halves, two by two: a scale and a shift.
using HalfPairs = u32 __attribute__((vector_size(sizeof(Halves))));

struct Int8 {
  static constexpr int kPerByte = 1;

  static WARPLOOM_INLINE Floats read(const u8* source) { return to<Floats>(load_signed(source)); }
};

/// Unsigned, with the earlier code in the low half of a byte.
struct Int4 {
  static constexpr int kPerByte = 2;

  static WARPLOOM_INLINE Floats read(const u8* source) {
    using Longs = u64 __attribute__((vector_size(sizeof(Words))));
    u64 bits = 0;
    std::memcpy(&bits, source, kLanes / kPerByte);
    const auto words = as<Words>(Longs{} + bits);
    const Words spread = shuffle(words, words, [](int lane) { return lane / 8; });
    return to<Floats>(as<Ints>(spread >> lane_indices() % 8 * 4 & 15));
  }
};

/// E4M3, without infinities.
struct Float8 {
  static constexpr int kPerByte = 1;

  static WARPLOOM_INLINE Floats read(const u8* source) {
#if WARPLOOM_VECTOR_BYTES == 64
    const auto codes = as<Halves>(_mm256_cvtepi8_epi16(load<__m128i>(source)));
#elif WARPLOOM_VECTOR_BYTES == 32
    const auto codes = as<Halves>(_mm_cvtepi8_epi16(_mm_loadu_si64(source)));
#else
    const auto codes = to<Halves>(load_signed(source));
#endif
    // Moved into a float16, a code keeps its subnormals and is 2^8 too small. Only NaN's carries
    // into the top bit of the exponent.
    const Halves finite = codes << 7 & 0xbf80;
    return Float16::widen(finite | ((finite + 0x80) & 0x4000)) * 0x1p8F;
  }
};

/// Calls `visit` with the type above that stands for a dtype of codes.
template <class Visit>
WARPLOOM_INLINE void visit_code(DType dtype, const Visit& visit) {
  switch (dtype) {
    case DType::kInt8:
      return visit(Int8{});
    case DType::kUInt8:
      return visit(Int4{});
    default:
      return visit(Float8{});
  }
}

namespace detail {

template <class Code, class Wide>
void dequantize(Tile target, const Rows& codes, const Rows& scales) {
  constexpr int kBytes = kLanes / Code::kPerByte;
  const int bytes = codes.width, groups = scales.width, group_bytes = bytes / groups;
  const int adjacent = codes.step == 1 ? bytes : 0;
  for (int row = 0; row < codes.count; ++row) {
    const auto* source = reinterpret_cast<const u8*>(codes.starts[row]);
    auto* wide = reinterpret_cast<typename Wide::Stored*>(target.at(row));
    for (int group = 0; group < groups; ++group) {
      const u32 pair = load<u32>(scales.starts[row] + group * sizeof(u32));
      const Floats both = Float16::widen(as<Halves>(HalfPairs{} + pair));
      const Floats scale = splat(both[0]), shift = splat(both[1]);
      const auto put = [&](i64 byte, const u8* from) {
        Wide::write(wide + byte * Code::kPerByte, multiply_add(Code::read(from), scale, shift));
      };

      // What a vector spills past the end of its group, the next group overwrites.
      const int end = (group + 1) * group_bytes;
      int byte = group * group_bytes;
      for (; byte < lesser(end, adjacent - kBytes + 1); byte += kBytes) put(byte, source + byte);
      for (; byte < end; byte += kBytes) {
        u8 gathered[kBytes] = {};
        for (int i = 0; i < lesser(end - byte, kBytes); ++i) {
          gathered[i] = source[(byte + i) * codes.step];
        }
        put(byte, gathered);
      }
    }
    Wide::write(wide + bytes * Code::kPerByte, Floats{});
  }
}

}  // namespace detail

/// Fills each row of `target` with code * scale + shift, as elements of type `Wide`, and a vector
/// of zeros. A row of `scales` has a float16 pair (scale, shift) for each of its `width` equal
/// groups.
template <class Wide>
[[gnu::noinline]] void dequantize(Tile target, const Rows& codes, const Rows& scales) {
  visit_code(codes.dtype,
             [&]<class Code>(Code) { detail::dequantize<Code, Wide>(target, codes, scales); });
}

}  // namespace warploom::cpu::WARPLOOM_ISA
