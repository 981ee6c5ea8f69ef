#pragma once

// Every row-wise op, forward and backward.
//
// Constants: the members of RowVariant; a dtype for each Slot; kAxes; and the members of the host's
// RowPlan.

#include "core/portable/rowwise/ops.h"
#include "cuda/kernels/ptx/launch.cuh"
#include "cuda/kernels/rowwise/row.cuh"

namespace warploom {

WARPLOOM_INLINE void run_team(const RowParams& params) {
  constexpr RowVariant kVariant = DeviceRow::variant();
  const int team = kTeam >= kThreads ? blockIdx.x / kCluster
                                     : blockIdx.x * (kThreads / kTeam) + threadIdx.x / kTeam;
  const Division place =
      needs_whole_row(kVariant.op) ? Division{team, 0} : params.strips.divide(team);
  const bool has_rows = kTeamsInBlock == 1 || place.quotient < params.row_step;
  if constexpr (kVariant.op == RowOp::kAddRows || kDropout) wait_for_previous_kernel();

  DeviceRow row(params, place.remainder, has_rows ? place.quotient : 0);
  for (int number = place.quotient; has_rows;) {
    row.move_to(number);
    run_row_op<kVariant.op>(row);
    number += params.row_step;
    if (!kSumsRows || number >= params.problem.rows) break;
  }
  if constexpr (kSumsRows) {
    let_next_kernel_start();
    row.store_sums(has_rows);
  }
}

}  // namespace warploom
