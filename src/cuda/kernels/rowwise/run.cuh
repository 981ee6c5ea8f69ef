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
  constexpr bool kSumsRows = DeviceRow::has(kWeightGrad) || DeviceRow::has(kBiasGrad);
  const int team = kTeam >= kThreads ? blockIdx.x / kCluster
                                     : blockIdx.x * (kThreads / kTeam) + threadIdx.x / kTeam;
  const Division place =
      needs_whole_row(kVariant.op) ? Division{team, 0} : params.strips.divide(team);
  if (place.quotient >= params.row_step) return;
  if constexpr (kVariant.op == RowOp::kAddRows) wait_for_previous_kernel();

  DeviceRow row(params, place.remainder, place.quotient);
  int number = place.quotient;
  do {
    row.move_to(number);
    run_row_op<kVariant.op>(row);
    number += params.row_step;
  } while (kSumsRows && number < params.problem.rows);
  if constexpr (kSumsRows) let_next_kernel_start();
  row.finish();
}

}  // namespace warploom
