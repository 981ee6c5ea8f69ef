#pragma once

#include "core/portable/base.h"

namespace warploom {

struct Division {
  int quotient, remainder;
};

/// Divides numbers below 2^31 by a multiplication and a shift. A GPU has no divider.
class Divisor {
 public:
  Divisor() = default;
  WARPLOOM_INLINE constexpr explicit Divisor(int value) : value_(value) {
    while ((i64{1} << (shift_ - kWordBits)) < value) ++shift_;
    multiplier_ = static_cast<u32>(ceil_div(u64{1} << shift_, static_cast<u64>(value)));
  }

  WARPLOOM_INLINE constexpr int value() const { return value_; }
  WARPLOOM_INLINE constexpr Division divide(int number) const {
    const int quotient = static_cast<int>(u64{static_cast<u32>(number)} * multiplier_ >> shift_);
    return {quotient, number - quotient * value_};
  }

 private:
  static constexpr int kWordBits = 31;

  int value_ = 1, shift_ = kWordBits;
  u32 multiplier_ = 1U << kWordBits;
};

}  // namespace warploom
