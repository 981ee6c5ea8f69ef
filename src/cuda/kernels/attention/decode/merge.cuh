// Joins the pieces of the passes that decoding cut. There is a block for each slot of each decoding
// block, and the teams that shared a pass share its merge too. The order of the sums is fixed.

#include "cuda/kernels/attention/decode/rows.cuh"
#include "cuda/kernels/ptx/launch.cuh"

namespace warploom {

constexpr int kPartialsPerRow = kValueColumns / Partial::kColumns;

WARPLOOM_INLINE Partial from_lane_across(const Partial& own, int distance) {
  const auto theirs = [&](float value) { return __shfl_xor_sync(kAllLanes, value, distance); };
  const float4& values = own.values;
  return {{theirs(own.row.maximum), theirs(own.row.sum)},
          {theirs(values.x), theirs(values.y), theirs(values.z), theirs(values.w)}};
}

extern "C" __global__ void __launch_bounds__(kThreads)
    attention_decode_merge(const __grid_constant__ DecodeParams params) {
  const Member member = Member::numbered(blockIdx.x / Pieces::kSlots, params.partition);
  wait_for_previous_kernel();
  let_next_kernel_start();
  const CutPass cut =
      params.pieces.passes[Pieces::kSlots * member.team + blockIdx.x % Pieces::kSlots];
  if (cut.teams == 0) return;
  const Work work = member.work(params, cut.sequence, cut.pass);
  const int count = max(rows_in(work, params.partition), 0) * kPartialsPerRow;
  const int share = ceil_div(count, cut.teams), begin = (member.team - cut.first_team) * share;
  const int end = min(begin + share, count);

  // The more pieces, the smaller the share: so spare threads divide the pieces among them.
  int lanes = 1;
  while (lanes < min(cut.teams, kWarpSize) && 2 * lanes * share <= kThreads) lanes *= 2;

  for (int first = begin; first < end; first += kThreads / lanes) {
    const int index = first + threadIdx.x / lanes, own_lane = threadIdx.x % lanes;
    const int row = index / kPartialsPerRow, column = index % kPartialsPerRow * Partial::kColumns;
    Partial merged;
#pragma unroll 4
    for (int piece = own_lane; piece < (index < end ? cut.teams : 0); piece += lanes) {
      const i64 piece_row =
          member.piece_row(params.partition, Pieces::slot(cut, cut.first_team + piece));
      merged.add(Partial::load(params.pieces, piece_row + row, column), params.parts);
    }
    for (int distance = 1; distance < lanes; distance *= 2) {
      merged.add(from_lane_across(merged, distance), params.parts);
    }
    if (index < end && own_lane == 0) merged.store_output(params, work, row, column);
  }
}

}  // namespace warploom
