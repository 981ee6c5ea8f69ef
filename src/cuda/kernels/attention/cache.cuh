#pragma once

#include "cuda/kernels/attention/schedule.cuh"

namespace warploom {

/// Where one key of a sequence lies in k and v, paged or not.
class CacheRow {
 public:
  WARPLOOM_INLINE CacheRow(const AttentionParts& parts, const Tile& tile, int key, bool exists)
      : place_{tile.keys.batch, tile.keys.start + key}, exists_(exists) {
    if (kPaged) place_ = exists ? parts.pages.find(tile.sequence, place_.row) : KeyPlace{0, 0};
  }

  WARPLOOM_INLINE const KeyPlace& place() const { return place_; }

  /// Null if the key does not exist. The tensor's strides count Ts.
  template <class T>
  WARPLOOM_INLINE const T* in(const HeadTensor& tensor, int head, int column = 0) const {
    const i64 offset = tensor.offset({.batch = place_.batch}, head, place_.row) + column;
    return exists_ ? static_cast<const T*>(tensor.data) + offset : nullptr;
  }

 private:
  KeyPlace place_;
  bool exists_;
};

}  // namespace warploom
