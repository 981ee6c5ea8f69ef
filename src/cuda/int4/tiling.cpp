#include "cuda/int4/tiling.h"

#include <algorithm>
#include <bit>

#include "core/check.h"

namespace warploom::cuda {
namespace {

using namespace int4;

constexpr int kHopper = 90;
constexpr int kWarpSize = 32;
constexpr int kTileAlignment = 1024, kReservedBytes = 1024, kBarrierBytes = 1024;
constexpr int kMostStages = 8, kMostSplits = 16;

int stage_bytes(const Int4Tiling& tiling, int group_size) {
  const int x = tiling.rows * kBlockInputs * 2;
  const int weights = tiling.strips * block_rows(group_size) * kLineBytes;
  return round_up(tiling.teams * (x + weights), kTileAlignment);
}

/// Gives the tile as many stages as there is room for, which may be too few.
Int4Tiling with_stages(Int4Tiling tiling, const Gpu& gpu, int cap, int group_size) {
  const int meeting = (tiling.teams - 1) * tiling.strips * kStripOutputs * tiling.rows * 4;
  const int beside = tiling.kernel == Int4Kernel::kHopper ? kBarrierBytes + meeting : 0;
  const int whole = cap > 0 ? lesser(cap + kReservedBytes, gpu.shared_bytes_per_multiprocessor)
                            : gpu.shared_bytes_per_multiprocessor;
  const int room = lesser(whole / tiling.resident - kReservedBytes, gpu.shared_bytes) - beside;
  tiling.stages = lesser(room / stage_bytes(tiling, group_size), kMostStages);
  tiling.shared_bytes = greater(beside + tiling.stages * stage_bytes(tiling, group_size), meeting);
  return tiling;
}

/// Splitting the inputs fills idle multiprocessors, for the price of a second kernel.
int choose_splits(const Int4Tiling& tiling, const Gpu& gpu, const Linear& call) {
  // In the time that a multiprocessor takes over one block of weights for a few rows.
  constexpr double kStart = 8, kJoin = 16, kSumsPerUnit = 16384, kRowsPerUnit = 32;
  const double step =
      tiling.teams * tiling.strips / double{kRowLines} * std::max(1.0, tiling.rows / kRowsPerUnit);
  const auto cost = [&](int splits) {
    const i64 waves = ceil_div(tiling.tiles(call) * splits, gpu.multiprocessors);
    const double sums = 1.0 * splits * call.rows * call.weight.outputs;
    return static_cast<double>(waves) *
               (ceil_div(tiling.steps(call), splits) * step + kStart / tiling.resident) +
           (splits > 1 ? kJoin + sums / kSumsPerUnit : 0);
  };
  int best = 1;
  for (int splits = 2; splits <= lesser(tiling.steps(call), kMostSplits); ++splits) {
    if (cost(splits) < cost(best)) best = splits;
  }
  return best;
}

Int4Tiling choose_tile(const Gpu& gpu, const Settings& settings, const Linear& call) {
  if (static_cast<DType>(call.dtype) == DType::kFloat32) {
    return {.kernel = Int4Kernel::kFloat32,
            .rows = call.rows == 1 ? 1 : 4,
            .strips = kRowLines,
            .resident = 4};
  }
  const int group_size = call.weight.group_size;
  const int rows = static_cast<int>(std::bit_ceil<unsigned>(clamped(call.rows, 8, 128)));
  if (gpu.architecture == kHopper && settings.gpu_backend != GpuBackend::kMma) {
    return with_stages({.kernel = Int4Kernel::kHopper, .rows = rows, .strips = 8}, gpu, 0,
                       group_size);
  }
  Int4Tiling tiling{.rows = rows, .strips = 8};
  for (;; tiling.rows /= 2) {
    tiling = with_stages(tiling, gpu, settings.shared_memory_cap, group_size);
    if (tiling.stages >= 2) return tiling;
    if (tiling.rows == 8) fail<Unsupported>("int4_linear: no tile fits in shared memory");
  }
}

}  // namespace

int Int4Tiling::threads() const {
  if (kernel == Int4Kernel::kFloat32) return kPlainThreads;
  return strips * teams * kWarpSize + (kernel == Int4Kernel::kHopper ? producer_threads(rows) : 0);
}

Int4Tiling choose_int4_tiling(const Gpu& gpu, const Settings& settings, const Linear& call) {
  Int4Tiling tiling = choose_tile(gpu, settings, call);
  tiling.splits = choose_splits(tiling, gpu, call);
  return tiling;
}

}  // namespace warploom::cuda
