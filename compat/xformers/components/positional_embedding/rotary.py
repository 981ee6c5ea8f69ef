"""Rotary embeddings that pair column c with column c + size / 2."""

from typing import Any

import torch
from torch import Tensor, nn


def rotate_half(x: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


def apply_rotary_pos_emb(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The tables are [1, 1, at least x's tokens, size]."""
    tokens = x.shape[-2]
    return x * cos[:, :, :tokens] + rotate_half(x) * sin[:, :, :tokens]


class RotaryEmbedding(nn.Module):
    """Users may set `inv_freq` to anything, which `warploom.apply_rope` cannot follow."""

    inv_freq: Tensor

    def __init__(self, dim_model: int, *_: Any, **__: Any) -> None:
        super().__init__()
        self.register_buffer("inv_freq", 10000 ** -(torch.arange(0, dim_model, 2) / dim_model))

    def forward(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        positions = torch.arange(max(q.shape[-2], k.shape[-2]), device=k.device)
        angles = (positions[:, None] * self.inv_freq.float()).repeat(1, 1, 1, 2)
        cos, sin = angles.cos().to(k.dtype), angles.sin().to(k.dtype)
        return apply_rotary_pos_emb(q, cos, sin), apply_rotary_pos_emb(k, cos, sin)
