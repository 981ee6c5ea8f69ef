#pragma once

// Headers in this folder are compiled by the host compiler and by NVRTC, so they include no
// standard header. They hold the arithmetic on which every back end must agree.

#ifdef __CUDACC_RTC__
#define WARPLOOM_INLINE __device__ __forceinline__
#else
#define WARPLOOM_INLINE inline __attribute__((always_inline))
#endif

namespace warploom {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

template <class T>
WARPLOOM_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}
template <class T>
WARPLOOM_INLINE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}
template <class T>
WARPLOOM_INLINE constexpr T clamped(T value, T low, T high) {
  return lesser(greater(value, low), high);
}
template <class T, class U>
WARPLOOM_INLINE constexpr T ceil_div(T value, U step) {
  return (value + step - 1) / step;
}
template <class T, class U>
WARPLOOM_INLINE constexpr T round_up(T value, U step) {
  return ceil_div(value, step) * step;
}

/// [begin, end), and empty whenever end <= begin.
struct Interval {
  int begin, end;

  WARPLOOM_INLINE constexpr int size() const { return greater(end - begin, 0); }
  WARPLOOM_INLINE constexpr bool covers(Interval other) const {
    return begin <= other.begin && other.end <= end;
  }
};

}  // namespace warploom
