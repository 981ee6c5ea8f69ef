#pragma once

// Arithmetic on the two float16 of a word, and ways to make them from narrower codes.

#include "core/portable/base.h"

namespace warploom {

WARPLOOM_INLINE u32 half_pair_fma(u32 a, u32 b, u32 c) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

WARPLOOM_INLINE u32 half_pair_subtract(u32 a, u32 b) {
  asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

WARPLOOM_INLINE u32 low_halves(u32 first, u32 second) { return __byte_perm(first, second, 0x5410); }
WARPLOOM_INLINE u32 high_halves(u32 first, u32 second) {
  return __byte_perm(first, second, 0x7632);
}

/// (word & mask) ^ flip as one instruction. The compiler makes two, having two constants to place.
WARPLOOM_INLINE u32 mask_and_flip(u32 word, u32 mask, u32 flip) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(word) : "r"(mask), "r"(flip));
  return word;
}

// Each of these converts code `which` of the word's low 16 bits, and the same of its high 16 bits.
// An integer becomes the low bits of a power of two's mantissa, and that power is taken off again.

WARPLOOM_INLINE u32 half_pair_from_uint4(u32 word, int which) {
  const u32 power = which % 2 == 0 ? 0x64006400 : 0x54005400;  // 1024 and 64
  const u32 mask = which % 2 == 0 ? 0x000f000f : 0x00f000f0;
  return half_pair_subtract(mask_and_flip(word >> which / 2 * 8, mask, power), power);
}

WARPLOOM_INLINE u32 half_pair_from_int8(u32 word, int which) {
  constexpr u32 kBiasedZero = 0x64806480;  // 1024 + 128
  return half_pair_subtract(mask_and_flip(word >> which * 8, 0x00ff00ff, kBiasedZero), kBiasedZero);
}

/// kNative needs sm_89.
template <bool kNative>
WARPLOOM_INLINE u32 half_pair_from_float8(u32 word, int which) {
  if constexpr (kNative) {
    const u16 codes = __byte_perm(word, 0, 0x3120) >> which * 16;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(word) : "h"(codes));
    return word;
  } else {
    // In a float16's fields the code stands for 1/256 of its value. Only NaN's bits carry.
    const u32 codes = word << (1 - which) * 8, magnitude = codes >> 1 & 0x3f803f80;
    const u32 nan = (magnitude + 0x00800080) & 0x40004000;
    return half_pair_fma((codes & 0x80008000) | magnitude | nan, 0x5c005c00, 0x80008000);
  }
}

}  // namespace warploom
