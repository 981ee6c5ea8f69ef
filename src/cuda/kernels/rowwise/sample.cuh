#pragma once

#include "cuda/kernels/rowwise/variant.cuh"

namespace warploom {

/// A row's first piece, which every thread loads. Its mean stands in for layer norm's rough one,
/// and spares a large team a pass and a meeting. That mean lies within sqrt(width / 8) deviations
/// of the true one, so the variance loses at most 11 of its 24 bits: fine for results of 16.
class RowSample {
 public:
  static constexpr bool kUsed = kCentred && kLanes == 8 && kOutType != 0 && kOutXType != 0 &&
                                kFringe == 0 && !kStreams && kSegment > 4096 && kSegment <= 16384;

  /// Ignores a slot that is no part of what is normalised.
  WARPLOOM_INLINE void load(int slot, const char* start) {
    if (covers(slot)) pieces_[slot].load(type_of(slot), start);
  }

  WARPLOOM_INLINE float mean() const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 2 * kLanes; ++i) {
      const int slot = i / kLanes;
      if (covers(slot)) sum += pieces_[slot].get(type_of(slot), i % kLanes);
    }
    return sum / kLanes;
  }

 private:
  static WARPLOOM_INLINE constexpr bool covers(int slot) {
    return kUsed && (slot == kX || (slot == kY && is_present(kY) && is_present(kOut)));
  }

  Piece<kLanes> pieces_[2];
};

}  // namespace warploom
