"""xFormers' attentions, on [batch * heads, tokens, size]."""

# ruff: noqa: F401 - this module gathers names

from typing import Any

from torch import Tensor

from xformers.components.attention import (
    attention_patterns,
    compositional,
    core,
    fourier_mix,
    lambda_layer,
    pooling,
    sparsity_config,
    utils,
    visual,
)
from xformers.components.attention._sputnik_sparse import SparseCS
from xformers.components.attention.attention_mask import AttentionMask
from xformers.components.attention.base import ATTENTIONS, Attention, AttentionConfig
from xformers.components.attention.blocksparse import BlockSparseAttention
from xformers.components.attention.favor import FavorAttention
from xformers.components.attention.global_tokens import GlobalAttention
from xformers.components.attention.linformer import LinformerAttention
from xformers.components.attention.local import LocalAttention
from xformers.components.attention.nystrom import NystromAttention
from xformers.components.attention.ortho import OrthoFormerAttention
from xformers.components.attention.random import RandomAttention
from xformers.components.attention.scaled_dot_product import ScaledDotProduct

ATTENTION_REGISTRY, ATTENTION_CLASS_NAMES = ATTENTIONS.items, ATTENTIONS.class_names
register_attention = ATTENTIONS.register

_DENSITY_THRESHOLD = 0.30


def build_attention(config: Any) -> Any:
    return ATTENTIONS.build(config, "attention")


def sparsify(matrix: Tensor) -> SparseCS:
    return SparseCS(matrix)


def maybe_sparsify(matrix: Tensor) -> SparseCS | AttentionMask:
    is_dense = int(matrix.count_nonzero()) > _DENSITY_THRESHOLD * matrix.numel()
    return AttentionMask.from_bool(matrix) if is_dense else SparseCS(matrix, matrix.device)
