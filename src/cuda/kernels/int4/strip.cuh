#pragma once

// What the two tensor-core kernels share. Both compute the transposed product, since only the left
// operand can come from registers, and the right one may then be as narrow as 8 rows of x.
//
// A tile is kStrips strips of outputs by kRows rows. Each step brings one block for each of kTeams
// teams of warps, whose sums meet at the end.

#include "cuda/kernels/int4/dequantizer.cuh"
#include "cuda/kernels/int4/work.cuh"
#include "cuda/kernels/ptx/barrier.cuh"
#include "cuda/kernels/tile/swizzled_tile.cuh"

namespace warploom::int4 {

constexpr int kWarps = kStrips * kTeams, kPanels = kStrips / kRowLines;
constexpr int kBlockLines = block_rows(kGroupSize) * kRowLines;
constexpr int kGroupChunks = kGroupSize / kChunkInputs;
constexpr int kHalves = kStripOutputs / kFragmentRows;

/// One step's operands.
struct Stage {
  static constexpr int kLinePieces = kLineBytes / sizeof(uint4);
  static constexpr int kPanelLines = kTeams * kBlockLines, kLines = kPanels * kPanelLines;
  static constexpr int kInputs = kTeams * kBlockInputs;

  SwizzledTile<Element, kRows, kInputs> x;
  uint4 lines[kLines][kLinePieces];  ///< [panel, team, row, strip], swizzled as x is.

  WARPLOOM_INLINE const uint4& piece(u32 line, u32 index) const {
    return lines[line][index ^ line % kLinePieces];
  }
};

/// The sums of all teams but the first, on their way to it.
using TeamSums = float4[greater(kTeams - 1, 1)][kStrips][kRows / 4][kWarpSize];

using Weights = PackedFragment<Element, kChunkInputs>;

/// A warp's part of a tile. Rows r and r + 8 of its two fragments are the outputs 4 r to 4 r + 3,
/// so a thread loads its codes, and stores its results, with no exchange between lanes.
class Strip {
 public:
  Fragment<kRows> sums[kHalves];

  WARPLOOM_INLINE explicit Strip(int warp) : strip_(warp % kStrips), team_(warp / kStrips) {}

  /// The column of Stage::x at which a chunk of this warp's block starts.
  WARPLOOM_INLINE int column_of_chunk(int chunk) const {
    return team_ * kBlockInputs + chunk * kChunkInputs;
  }

  WARPLOOM_INLINE void clear() {
    for (auto& half : sums) half.clear();
  }

  /// Fetches all of a block that this thread needs.
  WARPLOOM_INLINE void load(const Stage& stage) {
    const u32 first = (strip_ / kRowLines * kTeams + team_) * kBlockLines + strip_ % kRowLines;
#pragma unroll
    for (int chunk = 0; chunk < kBlockChunks; ++chunk) {
      const u32 line = first + lane() % kQuad * kRowLines;
      codes_[chunk] = (&stage.piece(line, lane_row()))[chunk * kChunkPieces];
      if (chunk % kGroupChunks != 0) continue;
      const int group = chunk / kGroupChunks;
      grids_[group] = stage.piece(first + (kCodeRows + group) * kRowLines, lane_row());
    }
  }

  WARPLOOM_INLINE void dequantize(Weights (&weights)[kHalves], int chunk) const {
    const uint4 &codes = codes_[chunk], &grids = grids_[chunk / kGroupChunks];
    const u32 words[] = {codes.x, codes.y, codes.z, codes.w};
    const Grid grid[] = {{grids.x}, {grids.y}, {grids.z}, {grids.w}};
#pragma unroll
    for (int output = 0; output < kThreadOutputs; ++output) {
      const Dequantizer<Element> dequantizer(grid[output]);
#pragma unroll
      for (int which = 0; which < kWordCodes / 2; ++which) {
        weights[output / 2].pairs[2 * which + output % 2] = dequantizer.pair(words[output], which);
      }
    }
  }

  /// All kWarps warps call it together.
  WARPLOOM_INLINE void finish(const Params& params, const Work& work, TeamSums& meeting) {
    if constexpr (kTeams > 1) {
      meet_at<kWarps * kWarpSize>(1);  // Whoever used that memory is done.
      if (team_ > 0) {
#pragma unroll
        for (int i = 0; i < kOwnRows; ++i) meeting[team_ - 1][strip_][i][lane()] = row_sums(i);
      }
      meet_at<kWarps * kWarpSize>(1);
      if (team_ > 0) return;
    }
    const int first_row = work.row_tile * kRows + lane_column();
    const int strip = work.output_tile * kStrips + strip_;
    const Outputs outputs(params, strip * kStripOutputs + lane_row() * kThreadOutputs);
    outputs.write(work.split, [&](auto put) {
#pragma unroll
      for (int i = 0; i < kOwnRows; ++i) {
        float4 total = row_sums(i);
#pragma unroll
        for (int team = 1; team < kTeams; ++team) {
          add_to(total, meeting[team - 1][strip_][i][lane()]);
        }
        const int row = first_row + column_of(element_of(i));
        if (row < params.linear.rows) put(row, total);
      }
    });
  }

 private:
  static constexpr int kOwnRows = kRows / kQuad;
  static constexpr int kChunkPieces = kChunkRows * kRowLines * Stage::kLinePieces;

  WARPLOOM_INLINE static constexpr int element_of(int own_row) {
    return own_row / 2 * 4 + own_row % 2;
  }
  WARPLOOM_INLINE float4 row_sums(int own_row) const {
    const int i = element_of(own_row);
    constexpr float kGrow = u64{1} << Dequantizer<Element>::kShrink;
    return {sums[0][i] * kGrow, sums[0][i + 2] * kGrow, sums[1][i] * kGrow, sums[1][i + 2] * kGrow};
  }

  const u32 strip_, team_;
  uint4 codes_[kBlockChunks], grids_[kBlockInputs / kGroupSize];
};

}  // namespace warploom::int4
