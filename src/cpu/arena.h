#pragma once

#include <cstddef>

#include "core/portable/base.h"

namespace warploom::cpu {

constexpr int kCacheLine = 64;

/// Deals out pieces of scratch memory. With none to deal it returns null and only counts, so the
/// code that lays scratch out also measures it.
class Arena {
 public:
  WARPLOOM_INLINE explicit Arena(std::byte* memory = nullptr) : memory_(memory) {}

  template <class T>
  WARPLOOM_INLINE T* take(std::size_t count) {
    std::byte* piece = memory_ != nullptr ? memory_ + used_ : nullptr;
    used_ += round_up(count * sizeof(T), kCacheLine);
    return reinterpret_cast<T*>(piece);
  }

  WARPLOOM_INLINE std::size_t used() const { return used_; }

 private:
  std::byte* memory_;
  std::size_t used_ = 0;
};

}  // namespace warploom::cpu
