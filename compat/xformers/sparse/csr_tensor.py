"""Tensors of compressed rows."""

from warploom.sparse import CSRTensor as SparseCSRTensor

__all__ = ["SparseCSRTensor"]
