#pragma once

#include "core/portable/rowwise/problem.h"

namespace warploom::cuda {

constexpr int kPieceBytes = 16;

/// 0 if it is absent.
int size_of_element(const RowOperand& operand);

/// How a problem's rows fall into pieces, which a thread moves at once.
struct RowAlignment {
  bool adjacent = false;  ///< Whether the elements of every row are.
  int lanes = 1;          ///< Elements of a piece.
  int fringe = 0;         ///< The most elements of a row that lie outside its aligned pieces.
  int shifted = 0;        ///< A bit for each input whose pieces are out of step with the outputs'.
};

RowAlignment align_rows(const RowProblem& problem);

}  // namespace warploom::cuda
