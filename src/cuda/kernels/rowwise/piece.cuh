#pragma once

#include "core/portable/rowwise/problem.h"
#include "cuda/kernels/ptx/element.cuh"
#include "cuda/kernels/ptx/global.cuh"

namespace warploom {

WARPLOOM_INLINE constexpr int bytes_of(int dtype) {
  return dtype == 0 ? 4 : dtype == kBoolOperand ? 1 : 2;
}

/// kLanes adjacent elements, in registers as they lie in memory. Every `dtype` below is a constant
/// once inlined, so one branch remains, and only the words that it uses.
template <int kLanes>
class Piece {
 public:
  WARPLOOM_INLINE void clear() {
#pragma unroll
    for (u32& word : words_) word = 0;
  }

  WARPLOOM_INLINE void load(int dtype, const char* from) {
    in_moves(dtype, [&]<int kBytes>(int i) { load_global<kBytes>(words_ + 4 * i, from + 16 * i); });
  }
  WARPLOOM_INLINE void load_shared_row(int dtype, const char* from) {
    in_moves(dtype,
             [&]<int kBytes>(int i) { load_constant<kBytes>(words_ + 4 * i, from + 16 * i); });
  }
  WARPLOOM_INLINE void store(int dtype, char* to) const {
    in_moves(dtype, [&]<int kBytes>(int i) { store_global<kBytes>(to + 16 * i, words_ + 4 * i); });
  }

  WARPLOOM_INLINE float get(int dtype, int lane) const {
    if (dtype == 0) return __uint_as_float(words_[lane]);
    if (dtype == kBoolOperand) return (words_[lane / 4] & 0xffu << lane % 4 * 8) != 0 ? 1.f : 0.f;
    const u32 word = words_[lane / 2];
    const float2 pair = dtype == 1 ? unpack<Half>(word) : unpack<BFloat16>(word);
    return lane % 2 == 0 ? pair.x : pair.y;
  }

  WARPLOOM_INLINE void set(int dtype, const float (&values)[kLanes]) {
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) {
      const float low = values[lane], high = values[lesser(lane + 1, kLanes - 1)];
      if (dtype == 0) {
        words_[lane] = __float_as_uint(low);
      } else if (lane % 2 == 0) {
        words_[lane / 2] = dtype == 1 ? pack<Half>(low, high) : pack<BFloat16>(low, high);
      }
    }
  }

 private:
  template <int kSize, class Move>
  static WARPLOOM_INLINE void in_moves_of(const Move& move) {
    constexpr int kBytes = lesser(kSize * kLanes, 16);
#pragma unroll
    for (int i = 0; i < kSize * kLanes / kBytes; ++i) move.template operator()<kBytes>(i);
  }

  template <class Move>
  static WARPLOOM_INLINE void in_moves(int dtype, const Move& move) {
    if (bytes_of(dtype) == 4) return in_moves_of<4>(move);
    if (bytes_of(dtype) == 2) return in_moves_of<2>(move);
    in_moves_of<1>(move);
  }

  u32 words_[kLanes];
};

}  // namespace warploom
