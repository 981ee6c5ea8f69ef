"""The index arrays of compressed rows."""

from typing import Any

import torch
from torch import Tensor

from warploom.sparse import CSRTensor


def _diffsort(row_offsets: Tensor) -> Tensor:
    """The rows from the longest to the shortest."""
    return row_offsets.diff().argsort(descending=True)


def _csr_to_coo(
    m: int, n: int, row_offsets: Tensor, column_indices: Tensor
) -> tuple[Tensor, Tensor]:
    return torch.repeat_interleave(row_offsets.diff()), column_indices


def _dense_to_sparse(matrix: Tensor, device: Any) -> tuple[Tensor, ...]:
    """Values, rows by length, row offsets and columns."""
    sparse = CSRTensor.from_dense(matrix[None].to(device))
    offsets = sparse.crow_indices()
    indices = _diffsort(offsets), offsets, sparse.col_indices()
    return sparse.values()[0].float(), *(x.int() for x in indices)
