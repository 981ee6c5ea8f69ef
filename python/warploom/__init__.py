"""Transformer building blocks in C++, with a thin PyTorch front."""

from warploom import patterns
from warploom._backends import use_backend
from warploom._native import library as _library
from warploom._pattern import Pattern
from warploom._stack import get_stack_strides, stack_or_none, unbind
from warploom._transformers import register_transformers
from warploom.ops.attention.api import attention
from warploom.ops.attention.explain import Explanation, backends, explain
from warploom.ops.attention.parts import Mask, Sequences
from warploom.ops.attention.pytorch import scaled_dot_product_attention, varlen_attn
from warploom.ops.attention.quantized import QuantizedKV
from warploom.ops.merge import merge_attention
from warploom.ops.rope.api import append_to_cache, apply_rope
from warploom.ops.rope.call import Rope

__version__ = str(_library.version())

__all__ = [
    "Explanation",
    "Mask",
    "Pattern",
    "QuantizedKV",
    "Rope",
    "Sequences",
    "append_to_cache",
    "apply_rope",
    "attention",
    "backends",
    "explain",
    "get_stack_strides",
    "merge_attention",
    "patterns",
    "register_transformers",
    "scaled_dot_product_attention",
    "stack_or_none",
    "unbind",
    "use_backend",
    "varlen_attn",
]
