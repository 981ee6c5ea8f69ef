#pragma once

#include "cuda/kernels/ptx/copy.cuh"
#include "cuda/kernels/ptx/warp.cuh"

namespace warploom {

/// A warp starts to copy kRows rows that may lie anywhere, kCopyBytes (16 or 4) at a time. Lane r
/// gives the address of row r, or null for a row of zeros. `bytes` of each row exist, and zeros
/// follow up to kRowBytes. target(row, byte) is where a piece goes in shared memory.
template <int kRows, int kRowBytes, int kCopyBytes = 16, class Target>
WARPLOOM_INLINE void start_gather(const void* own_row, int bytes, Target target) {
  static_assert(kRows <= kWarpSize && kRowBytes % kCopyBytes == 0);
  constexpr int kLineBytes = 128;
  constexpr int kRunBytes = lesser(kRowBytes & -kRowBytes, kLineBytes);
  constexpr int kAcross = kRunBytes / kCopyBytes, kDown = kWarpSize / kAcross;
  const int first_row = lane() / kAcross, first_byte = lane() % kAcross * kCopyBytes;
#pragma unroll
  for (int down = 0; down < kRows; down += kDown) {
    const int row = down + first_row;
    const u64 from = __shfl_sync(kAllLanes, reinterpret_cast<u64>(own_row), row);
    if (down + kDown > kRows && row >= kRows) continue;
#pragma unroll
    for (int across = 0; across < kRowBytes; across += kRunBytes) {
      const int byte = across + first_byte;
      const auto* piece = reinterpret_cast<const char*>(from) + byte;
      const bool exists = from != 0 && byte < bytes;
      if constexpr (kCopyBytes == 16) {
        start_copy(target(row, byte), piece, exists);
      } else {
        start_word_copy(target(row, byte), piece, exists);
      }
    }
  }
}

}  // namespace warploom
