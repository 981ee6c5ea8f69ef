"""Helpers for users of the components."""

from xformers.helpers.timm_sparse_attention import TimmSparseAttention

__all__ = ["TimmSparseAttention"]
