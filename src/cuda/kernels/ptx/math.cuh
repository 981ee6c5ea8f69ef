#pragma once

#include "core/portable/base.h"

namespace warploom {

constexpr float kLog2E = 1.4426950408889634f, kLn2 = 0.6931471805599453f;

WARPLOOM_INLINE float infinity() { return __int_as_float(0x7f800000); }

/// Within 2 units in the last place. Denormal results become zero.
WARPLOOM_INLINE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

WARPLOOM_INLINE float fast_exp(float x) { return fast_exp2(x * kLog2E); }

/// Within 2^-22 absolute, or 2 units in the last place.
WARPLOOM_INLINE float fast_log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

WARPLOOM_INLINE float fast_log(float x) { return fast_log2(x) * kLn2; }

/// Within 1 unit in the last place.
WARPLOOM_INLINE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

/// Exact, for a power of two.
WARPLOOM_INLINE float inverse_of_power(float x) {
  return __uint_as_float(2 * __float_as_uint(1.0f) - __float_as_uint(x));
}

/// Within 2^-11 relative, so only for results that end in 16 bits.
WARPLOOM_INLINE float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

/// The largest of three, if `a` is not negative: such floats are ordered like their bits. From
/// sm_90 on it is one instruction, which floats do not have.
WARPLOOM_INLINE float max_if_positive(float a, float b, float c) {
  return __int_as_float(max(max(__float_as_int(a), __float_as_int(b)), __float_as_int(c)));
}

/// A word whose lowest `count` bits are set, for count from 0 to 32.
WARPLOOM_INLINE u32 low_bits(int count) { return __funnelshift_lc(~0u, 0, count); }

}  // namespace warploom
