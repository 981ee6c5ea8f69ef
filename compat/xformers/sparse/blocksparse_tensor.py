"""Tensors of square blocks."""

from warploom.sparse import BlockSparseTensor

__all__ = ["BlockSparseTensor"]
