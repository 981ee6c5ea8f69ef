#pragma once

#include "core/portable/activation.h"
#include "cuda/kernels/ptx/math.cuh"

namespace warploom {

template <class Result>
struct DeviceMath {
  using Value = float;
  static constexpr bool kHalfPrecision = sizeof(Result) == 2;

  static WARPLOOM_INLINE float exp2(float x) { return fast_exp2(x); }
  static WARPLOOM_INLINE float reciprocal(float x) { return fast_reciprocal(x); }
  static WARPLOOM_INLINE float magnitude(float x) { return fabsf(x); }
};

/// The value and slope of an activation, as accurate as elements of type `Result` need.
template <Activation kActivation, class Result>
WARPLOOM_INLINE Activated<DeviceMath<Result>> activate(float x) {
  return activate_with<kActivation, DeviceMath<Result>>(x);
}

}  // namespace warploom
