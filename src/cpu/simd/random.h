#pragma once

#include "core/portable/dropout.h"
#include "cpu/simd/vector.h"

namespace warploom::cpu::WARPLOOM_ISA {

/// A draw's state takes the low half of a 64-bit lane, where products are widest.
constexpr int kDraws = kLanes / 2;
using States = u64 __attribute__((vector_size(8 * kDraws)));

WARPLOOM_INLINE States multiply_low_halves(States a, u32 b) {
#if WARPLOOM_VECTOR_BYTES == 64
  return as<States>(_mm512_mul_epu32(as<__m512i>(a), _mm512_set1_epi64(b)));
#elif WARPLOOM_VECTOR_BYTES == 32
  return as<States>(_mm256_mul_epu32(as<__m256i>(a), _mm256_set1_epi64x(b)));
#else
  return (a & 0xffffffff) * b;
#endif
}

WARPLOOM_INLINE States counting_from(int first) {
  States lanes{};
  for (int lane = 0; lane < kDraws; ++lane) lanes[lane] = lane;
  return lanes + first;
}

/// The high halves of the lanes may hold anything.
struct LaneDraws {
  States near, far;
};

/// DropoutStream::draw in each lane.
WARPLOOM_INLINE LaneDraws draw_lanes(DropoutStream stream, States queries, States keys) {
  LaneDraws state{queries ^ stream.salt(), keys};
  WARPLOOM_UNROLL
  for (u32 round = 0; round < DropoutStream::kRounds; ++round) {
    const States product = multiply_low_halves(state.near, DropoutStream::kMultiplier);
    state = {product >> 32 ^ state.far ^ (stream.key() + round * DropoutStream::kKeyStep), product};
  }
  return state;
}

/// The draws of one query and a run of keys. Writes whole vectors.
[[gnu::noinline]] inline void draw_row(DropoutStream stream, u32 query, Interval keys,
                                       DropoutStream::Draw* draws) {
  States counters = counting_from(keys.begin);
  for (int i = 0; i < keys.size(); i += kDraws, counters += kDraws) {
    const auto [near, far] = draw_lanes(stream, States{} + query, counters);
    store(&draws[i].near, (near & 0xffffffff) | far << 32);
  }
}

}  // namespace warploom::cpu::WARPLOOM_ISA
