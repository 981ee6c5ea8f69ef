"""Sparse matrices."""

from warploom.sparse._sparsify24 import sparsify24, sparsify24_like
from warploom.sparse._tensor24 import Sparse24Tensor

__all__ = ["Sparse24Tensor", "sparsify24", "sparsify24_like"]
