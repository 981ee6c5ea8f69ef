#pragma once

#include "cpu/simd/vector.h"

namespace warploom::cpu::WARPLOOM_ISA {

constexpr float kLog2E = 1.44269504F, kLn2 = 0.693147181F;

/// first + x * (the rest as a polynomial in x). The coefficients below are minimax fits.
template <class... Rest>
WARPLOOM_INLINE Floats polynomial([[maybe_unused]] Floats x, float first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(first);
  } else {
    return multiply_add(polynomial(x, rest...), x, splat(first));
  }
}

/// The relative error of an exponential: 2e-7, or 3e-6 for a result that is rounded to 16 bits.
enum class Precision : u8 { kFloat32, kHalf };

/// 2^x. Exact at 0 and at both infinities; below 2^-126 it may give 0.
template <Precision kPrecision = Precision::kFloat32>
WARPLOOM_INLINE Floats exp2(Floats x) {
  const auto of_fraction = [](Floats f) {
    if (kPrecision == Precision::kHalf) {
      return polynomial(f, 1, 0.693044829F, 0.241280328F, 0.052242212F, 0.0134268475F);
    }
    return polynomial(f, 1, 0.693151312F, 0.240164444F, 0.0557999371F, 0.00901699679F,
                      0.0018671459F);
  };
#if WARPLOOM_VECTOR_BYTES == 64
  constexpr int kRoundDown = _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC;
  return _mm512_scalef_ps(of_fraction(_mm512_reduce_ps(x, kRoundDown)), x);
#else
  // The two bounds build the exponents of zero and infinity. A NaN passes both.
  constexpr float kBias = 127;
  x = maximum(splat(-kBias), x > kBias + 1 ? splat(kBias + 1) : x);
  const Ints exponent = to<Ints>(x + kBias);
  return of_fraction(x - (to<Floats>(exponent) - kBias)) * as<Floats>(as<Words>(exponent) << 23);
#endif
}

template <Precision kPrecision = Precision::kFloat32>
WARPLOOM_INLINE Floats exp(Floats x) {
  return exp2<kPrecision>(x * kLog2E);
}

/// The natural logarithm of a normal, positive x, to a relative 3e-7. Keeps a NaN or an infinity.
WARPLOOM_INLINE Floats log(Floats x) {
  constexpr u32 kRootOfHalf = 0x3f3504f3;
  const Ints exponent = as<Ints>(as<Words>(x) - kRootOfHalf) >> 23;
  const auto mantissa = as<Floats>(as<Words>(x) - (as<Words>(exponent) << 23));
  const Floats t = (mantissa - 1) / (mantissa + 1);
  const Floats of_mantissa = t * polynomial(t * t, 2, 0.666667762F, 0.399775571F, 0.298714327F);
  return x < kInfinity ? to<Floats>(exponent) * kLn2 + of_mantissa : x;
}

/// To a relative 3e-7.
WARPLOOM_INLINE Floats tanh(Floats x) {
  const Floats near_zero = x * polynomial(x * x, 1, -0.333332819F, 0.13331442F, -0.0537397017F,
                                          0.0206390415F, -0.00570493353F);
  const Floats size = 1 - 2 / (exp2(magnitude(x) * (2 * kLog2E)) + 1);
  return magnitude(x) < 0.625F ? near_zero : x < 0 ? -size : size;
}

}  // namespace warploom::cpu::WARPLOOM_ISA
