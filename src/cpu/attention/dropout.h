#pragma once

#include "cpu/attention/unit.h"

namespace warploom::cpu::WARPLOOM_ISA {

/// DropoutStream, a tile at a time.
class DropoutMask {
 public:
  DropoutMask(const AttentionParts& parts, Arena& arena)
      : factors_(take_panel_tile(arena, parts.seed != nullptr ? kTileKeys : 0)) {}

  /// What each weight is multiplied by, [key][row]. Without dropout the tile's data is null.
  [[gnu::noinline]] Tile factors(const Unit& unit, const Panel& panel, Interval keys) const {
    const AttentionParts& parts = unit.parts;
    if (parts.seed == nullptr) return {};
    const DropoutStream stream(*parts.seed, unit.sequence, panel.head[0]);
    const int origin = keys.begin / kSide * kSide;
    for (int square = 0; square < keys.end - origin; square += kSide) {
      // Two loops, so that the narrow stores of the first are over before the second loads them.
      for (int key = square; key < square + kReach; ++key) {
        draw(factors_.at(key), stream, panel, origin + key);
      }
      for (int key = square; key < square + kReach; ++key) decide(key, panel, parts.dropout);
    }
    return factors_.from_row(keys.begin - origin);
  }

 private:
  /// One draw serves a query and a key, and those that lie kReach further on.
  static constexpr int kReach = 8, kSide = 2 * kReach;
  /// A draw's state takes the low half of a 64-bit lane, where products are widest.
  static constexpr int kDraws = kLanes / 2;
  using States = u64 __attribute__((vector_size(8 * kDraws)));
  using Draws = u32 __attribute__((vector_size(4 * kDraws)));

  static WARPLOOM_INLINE States multiply_low_halves(States a, u32 b) {
#if WARPLOOM_VECTOR_BYTES == 64
    return as<States>(_mm512_mul_epu32(as<__m512i>(a), _mm512_set1_epi64(b)));
#elif WARPLOOM_VECTOR_BYTES == 32
    return as<States>(_mm256_mul_epu32(as<__m256i>(a), _mm256_set1_epi64x(b)));
#else
    return (a & 0xffffffff) * b;
#endif
  }

  /// Gives each row a word: its 16 bits for `key`, and above them those for key + kReach.
  static WARPLOOM_INLINE void draw(float* words, DropoutStream stream, const Panel& panel,
                                   u32 key) {
    States lanes{};
    for (int lane = 0; lane < kDraws; ++lane) lanes[lane] = lane;
    for (int square = 0; square < panel.rows; square += kSide) {
      for (int row = square; row < square + kReach; row += kDraws) {
        States near = (lanes + (panel.queries.begin + row)) ^ stream.salt(), far = States{} + key;
        WARPLOOM_UNROLL
        for (u32 round = 0; round < DropoutStream::kRounds; ++round) {
          const States product = multiply_low_halves(near, DropoutStream::kMultiplier);
          near = product >> 32 ^ far ^ (stream.key() + round * DropoutStream::kKeyStep);
          far = product;
        }
        store(words + row, to<Draws>(near));
        store(words + row + kReach, to<Draws>(far));
      }
    }
  }

  WARPLOOM_INLINE void decide(int key, const Panel& panel, DropoutRate rate) const {
    const auto factor = [&](Words bits) {
      return as<Ints>(bits) < static_cast<int>(rate.threshold) ? Floats{} : splat(rate.keep_scale);
    };
    for_each_vector(panel, [&](int row) {
      const auto words = as<Words>(factors_.get(key, row));
      factors_.set(key, row, factor(words & 0xffff));
      factors_.set(key + kReach, row, factor(words >> 16));
    });
  }

  const Tile factors_;
};

}  // namespace warploom::cpu::WARPLOOM_ISA
