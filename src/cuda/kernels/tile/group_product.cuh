#pragma once

// Asynchronous matrix products of a warpgroup, which has 64 rows of the result, 16 to each warp.

#include "cuda/kernels/ptx/warpgroup.cuh"
#include "cuda/kernels/tile/swizzled_tile.cuh"
#include "generated/wgmma.cuh"

namespace warploom {

constexpr int kGroupRows = kGroupWarps * kFragmentRows;
constexpr int kStepDepth = 16;

/// How wgmma finds step `step` of an operand's depth, which runs along the tile's rows or down
/// them.
template <int kPanelBytes, bool kDepthAlongRows>
WARPLOOM_INLINE u64 descriptor(u32 address, int step) {
  constexpr int kUnit = 16, kStepsPerPanel = kPanelColumns / kStepDepth;
  constexpr u32 kLeading = kDepthAlongRows ? 1 : kPanelBytes / kUnit;
  constexpr u32 kStride = 8 * kPanelRowBytes / kUnit, kSwizzle128 = 1u << 30;
  const int offset =
      kDepthAlongRows ? step / kStepsPerPanel * kPanelBytes + step % kStepsPerPanel * kStepDepth * 2
                      : step * kStepDepth * kPanelRowBytes;
  const u32 low = (address / kUnit % (1 << 14) | kLeading << 16) + offset / kUnit;
  // Joined in assembly, or the compiler would do the additions in 64 bits.
  u64 whole;
  asm("mov.b64 %0, {%1, %2};" : "=l"(whole) : "r"(low), "n"(kSwizzle128 | kStride));
  return whole;
}

/// Starts result = a b, or with `add` result += a b.
template <class T, int kColumns, int kDepth, int kPanelA, bool kFlipA, int kPanelB, bool kFlipB>
WARPLOOM_INLINE void start_multiply(Fragment<kColumns>& result,
                                    TileView<T, kGroupRows, kDepth, kPanelA, kFlipA> a,
                                    TileView<T, kDepth, kColumns, kPanelB, kFlipB> b,
                                    bool add = false) {
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < ceil_div(kDepth, kStepDepth); ++step) {
    Wgmma<kColumns>::template from_shared<kSame<T, Half>, kFlipA, !kFlipB>(
        result.values, descriptor<kPanelA, !kFlipA>(a.address, step),
        descriptor<kPanelB, kFlipB>(b.address, step), add || step > 0);
  }
  wgmma_commit();
}

/// Starts sum += a b.
template <class T, int kColumns, int kDepth, int kPanelB, bool kFlipB>
WARPLOOM_INLINE void start_accumulate(Fragment<kColumns>& sum, const PackedFragment<T, kDepth>& a,
                                      TileView<T, kDepth, kColumns, kPanelB, kFlipB> b) {
  static_assert(kDepth % kStepDepth == 0);
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < kDepth / kStepDepth; ++step) {
    Wgmma<kColumns>::template from_registers<kSame<T, Half>, 0, !kFlipB>(
        sum.values, a.pairs + 4 * step, descriptor<kPanelB, kFlipB>(b.address, step), 1);
  }
  wgmma_commit();
}

/// Keeps the compiler from moving what computes or reads `fragment` across this point.
template <int kColumns>
WARPLOOM_INLINE void pin(Fragment<kColumns>& fragment) {
#pragma unroll
  for (float& value : fragment.values) asm volatile("" : "+f"(value)::"memory");
}

/// Waits for `result`, after which kLater products were started. Naming it keeps the compiler from
/// reading it sooner. Inside a branch, this makes ptxas serialise every product.
template <int kLater = 0, int kColumns>
WARPLOOM_INLINE void wait_for(Fragment<kColumns>& result) {
  wgmma_wait<kLater>();
  pin(result);
}

}  // namespace warploom
