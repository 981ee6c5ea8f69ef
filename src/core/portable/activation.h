#pragma once

#include "core/portable/base.h"

#ifdef __CUDACC_RTC__
namespace warploom {
/// As in warploom/activation.h, which NVRTC cannot include.
enum class Activation : u8 {
  kNone,
  kRelu,
  kLeakyRelu,
  kSquaredRelu,
  kStarRelu,
  kGelu,
  kGeluTanh,
  kSmelu,
  kSilu,
};
}  // namespace warploom
#else
#include "warploom/activation.h"
#endif

// The activations, written once for a float and for a vector of them. A back end's `Math` has the
// number type `Value`, the functions exp2, reciprocal and magnitude, and `kHalfPrecision`, which
// says that the result is rounded to 16 bits.

namespace warploom {

/// The compiler drops the work for a member that nobody reads.
template <class Math>
struct Activated {
  typename Math::Value value, slope;
};

namespace activation_detail {

constexpr float kLog2OfE = 1.44269504F;

template <class Value, class... Rest>
WARPLOOM_INLINE Value horner(Value x, float first, float second, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return second * x + first;
  } else {
    return horner(x, second, rest...) * x + first;
  }
}

/// The normal distribution's tail beyond t >= 0, to an absolute 8e-8, or 3e-6 in half precision.
/// Its logarithm is nearly a parabola, so one exponential does, and small tails stay accurate.
template <class Math, class Value>
WARPLOOM_INLINE Value normal_tail(Value t) {
  if constexpr (Math::kHalfPrecision) {
    return Math::exp2(horner(t, -1.F, -1.15094574F, -0.460008333F, -0.0514540609F, 0.00680243927F,
                             -0.000417103257F));
  } else {
    return Math::exp2(horner(t, -1.F, -1.15111228F, -0.459133274F, -0.0527490443F, 0.00744724418F,
                             -0.00043441214F, -6.4590268e-05F, 1.45530224e-05F, -8.478867e-07F));
  }
}

template <class Math, class Value>
WARPLOOM_INLINE Activated<Math> gelu(Value x) {
  constexpr float kLog2OfPeakDensity = -1.32574806F;
  const Value tail = normal_tail<Math>(Math::magnitude(x));
  const Value below = x > 0.F ? 1.F - tail : tail;
  const Value density = Math::exp2(x * x * (-kLog2OfE / 2) + kLog2OfPeakDensity);
  return {x * below, x * density + below};
}

/// x sigmoid(u), from -u log2(e) and x du/dx.
template <class Math, class Value>
WARPLOOM_INLINE Activated<Math> times_sigmoid(Value x, Value exponent, Value x_du) {
  const Value sigmoid = Math::reciprocal(1.F + Math::exp2(exponent));
  return {x * sigmoid, (sigmoid - sigmoid * sigmoid) * x_du + sigmoid};
}

/// (1 + tanh(u)) / 2 is sigmoid(2 u), which does not cancel for negative u.
template <class Math, class Value>
WARPLOOM_INLINE Activated<Math> gelu_tanh(Value x) {
  constexpr float kLinear = 1.59576912F, kCubic = 0.044715F * kLinear;
  return times_sigmoid<Math>(x, x * horner(x * x, -kLog2OfE * kLinear, -kLog2OfE * kCubic),
                             x * horner(x * x, kLinear, 3 * kCubic));
}

}  // namespace activation_detail

/// An activation and its derivative at x. A NaN gives a NaN value.
template <Activation kActivation, class Math>
WARPLOOM_INLINE Activated<Math> activate_with(typename Math::Value x) {
  using Value = typename Math::Value;
  const Value zero{}, one = zero + 1.F;
  [[maybe_unused]] const Value positive = x <= 0.F ? zero : x;
  if constexpr (kActivation == Activation::kRelu) {
    return {positive, x <= 0.F ? zero : one};
  } else if constexpr (kActivation == Activation::kLeakyRelu) {
    const Value slope = x > 0.F ? one : zero + 0.01F;
    return {x * slope, slope};
  } else if constexpr (kActivation == Activation::kSquaredRelu) {
    return {positive * positive, 2.F * positive};
  } else if constexpr (kActivation == Activation::kStarRelu) {
    constexpr float kScale = 0.8944F, kShift = -0.4472F;
    return {kScale * positive * positive + kShift, 2 * kScale * positive};
  } else if constexpr (kActivation == Activation::kGelu) {
    return activation_detail::gelu<Math>(x);
  } else if constexpr (kActivation == Activation::kGeluTanh) {
    return activation_detail::gelu_tanh<Math>(x);
  } else if constexpr (kActivation == Activation::kSmelu) {
    const Value slope = x <= -2.F ? zero : x >= 2.F ? one : 0.25F * x + 0.5F;
    return {x >= 2.F ? x : 2.F * slope * slope, slope};
  } else if constexpr (kActivation == Activation::kSilu) {
    return activation_detail::times_sigmoid<Math>(x, x * -activation_detail::kLog2OfE, x);
  } else {
    return {x, one};
  }
}

}  // namespace warploom
