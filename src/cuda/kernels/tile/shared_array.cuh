#pragma once

#include "core/portable/base.h"

namespace warploom {

extern __shared__ __align__(1024) char dynamic_shared[];

struct SharedStart {
  static constexpr int kEnd = 0;
};

/// kCount objects in the block's shared memory, placed after `Before`. A layout is a chain of these
/// types, so every address is a constant, and an array that a variant does not use takes no room.
template <class T, int kCount, class Before = SharedStart>
struct SharedArray {
  static constexpr int kBegin = kCount == 0 ? Before::kEnd : round_up(Before::kEnd, alignof(T));
  static constexpr int kEnd = kBegin + kCount * sizeof(T);

  WARPLOOM_INLINE static T& at(int index) {
    return reinterpret_cast<T*>(dynamic_shared + kBegin)[index];
  }
};

}  // namespace warploom
