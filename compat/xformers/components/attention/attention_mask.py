"""An additive mask."""

from typing import Any

import torch
from torch import Tensor

from xformers.components._native import require
from xformers.components.attention.utils import bool_mask_to_additive


class AttentionMask:
    """`values` are [batch or 1, queries, keys]: 0 where visible, and minus infinity where not."""

    is_sparse = False

    def __init__(self, additive_mask: Tensor, is_causal: bool = False) -> None:
        require(
            additive_mask.is_floating_point(), f"an additive mask cannot be {additive_mask.dtype}"
        )
        self.values = additive_mask[None] if additive_mask.ndim == 2 else additive_mask
        self.is_causal = is_causal
        self.seq_len, self.to_seq_len = self.values.shape[-2:]

    @classmethod
    def from_bool(cls, x: Tensor) -> "AttentionMask":
        """True is visible."""
        return cls(bool_mask_to_additive(x))

    @classmethod
    def from_multiplicative(cls, x: Tensor) -> "AttentionMask":
        return cls.from_bool(x != 0)

    @classmethod
    def make_causal(
        cls,
        seq_len: int,
        to_seq_len: int | None = None,
        device: torch.device | None = None,
        dtype: torch.dtype | None = None,
    ) -> "AttentionMask":
        hidden = torch.full(
            (seq_len, to_seq_len or seq_len), -torch.inf, device=device, dtype=dtype
        )
        return cls(hidden.triu_(1), is_causal=True)

    def make_crop(self, seq_len: int, to_seq_len: int | None = None) -> "AttentionMask":
        return AttentionMask(self.values[:, :seq_len, : to_seq_len or seq_len], self.is_causal)

    def to_bool(self) -> Tensor:
        return self.values != -torch.inf

    def to(self, device: Any = None, dtype: torch.dtype | None = None) -> "AttentionMask":
        values = self.values.to(device=device, dtype=dtype)
        return self if values is self.values else AttentionMask(values, self.is_causal)

    def __add__(self, other: "AttentionMask") -> "AttentionMask":
        return AttentionMask(self.values + other.values)

    def __getattr__(self, name: str) -> Any:
        if name not in ("device", "dtype", "ndim", "shape"):
            raise AttributeError(f"AttentionMask has no attribute {name!r}")
        return getattr(self.values, name)

    def __repr__(self) -> str:
        return f"AttentionMask({self.values}, is_causal={self.is_causal})"
