"""Modules over the fused ops."""

from warploom.nn._rowwise import BiasActivation, LayerNorm, LinearCrossEntropy, RMSNorm

__all__ = ["BiasActivation", "LayerNorm", "LinearCrossEntropy", "RMSNorm"]
