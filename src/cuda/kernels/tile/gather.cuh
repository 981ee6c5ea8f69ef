#pragma once

#include "cuda/kernels/ptx/copy.cuh"
#include "cuda/kernels/ptx/warp.cuh"

namespace warploom {

constexpr int kLineBytes = 128;

/// Rows in shared memory, as lines of 128 bytes that may lie apart.
struct GatherShape {
  int rows, row_bytes;
  int copy_bytes = 16;  ///< Or 4.
  int line_stride = kLineBytes;
};

/// A warp starts to copy rows that may lie anywhere. Lane r gives the address of row r, or null for
/// a row of zeros. `bytes` of each row exist, and zeros follow. target(row, byte) is the shared
/// address of a byte in a row's first line.
template <GatherShape kShape, class Target>
WARPLOOM_INLINE void start_gather(const void* own_row, int bytes, Target target) {
  static_assert(kShape.rows <= kWarpSize && kShape.row_bytes % kShape.copy_bytes == 0);
  constexpr int kRunBytes = lesser(kShape.row_bytes & -kShape.row_bytes, kLineBytes);
  constexpr u32 kAcross = kRunBytes / kShape.copy_bytes, kDown = kWarpSize / kAcross;
  const int first_row = lane() / kAcross, first_byte = lane() % kAcross * kShape.copy_bytes;
#pragma unroll
  for (int down = 0; down < kShape.rows; down += kDown) {
    const int row = down + first_row;
    const u64 start = __shfl_sync(kAllLanes, reinterpret_cast<u64>(own_row), row);
    if (down + kDown > kShape.rows && row >= kShape.rows) continue;
    const auto* from = reinterpret_cast<const char*>(start) + first_byte;
#pragma unroll
    for (int across = 0; across < kShape.row_bytes; across += kRunBytes) {
      const u32 to =
          target(row, first_byte + across % kLineBytes) + across / kLineBytes * kShape.line_stride;
      const bool exists = start != 0 && across + first_byte < bytes;
      if constexpr (kShape.copy_bytes == 16) {
        start_copy(to, from + across, exists);
      } else {
        start_word_copy(to, from + across, exists);
      }
    }
  }
}

}  // namespace warploom
