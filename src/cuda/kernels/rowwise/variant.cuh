#pragma once

// What the kernel's constants mean together.

#include "cuda/kernels/rowwise/params.h"
#include "cuda/kernels/rowwise/piece.cuh"
#include "cuda/kernels/rowwise/team.cuh"

namespace warploom {

using RowTeam = Team<kTeam, kCluster>;

constexpr int kPieceStep = kTeam * kLanes, kSegment = kPieces * kPieceStep;
constexpr int kTeamsInBlock = ceil_div(kThreads, kTeam);

WARPLOOM_INLINE constexpr int type_of(int slot) {
  constexpr int kTypes[kSlots] = {kXType,   kYType,    kGradType, kWeightType,     kBiasType,
                                  kOutType, kOutXType, kOutYType, kWeightSumsType, kBiasSumsType};
  return kTypes[slot];
}
WARPLOOM_INLINE constexpr bool is_present(int slot) { return type_of(slot) != kAbsentOperand; }
WARPLOOM_INLINE constexpr bool is_shifted(int slot) { return (kShifted >> slot & 1) != 0; }

constexpr bool kSumsRows = is_present(kWeightGrad) || is_present(kBiasGrad);

}  // namespace warploom
