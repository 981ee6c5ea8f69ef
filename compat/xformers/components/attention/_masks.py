"""Turns xFormers' layouts and masks into those of `warploom.attention`."""

from typing import Any

import torch
from torch import Tensor

from xformers.components._native import require
from xformers.components.attention.attention_mask import AttentionMask


def to_native(x: Tensor) -> Tensor:
    """[batch * heads, tokens, size] or [batch, heads, tokens, size], with the heads third."""
    require(x.ndim in (3, 4), f"an input has shape {list(x.shape)}, but needs 3 or 4 axes")
    return x[:, :, None] if x.ndim == 3 else x.transpose(1, 2)


def from_native(out: Tensor, q: Tensor) -> Tensor:
    return out[:, :, 0] if q.ndim == 3 else out.transpose(1, 2)


def to_bias(mask: Any, q: Tensor, keys: int) -> Tensor | None:
    """For a native q. A mask for more tokens is cropped, and one for fewer heads is tiled."""
    if mask is None:
        return None
    bias: Tensor = mask.values if isinstance(mask, AttentionMask) else mask.to_dense()
    if bias.dtype not in (torch.bool, q.dtype):
        bias = bias.float()
    batch, queries, heads = q.shape[:3]
    if bias.ndim >= 2 and queries == keys and bias.shape[-2] > queries:
        bias = bias[..., :queries, :keys]
    if bias.ndim == 3 and bias.shape[0] not in (1, heads):
        count, folded = bias.shape[0], batch * heads
        require(folded % count == 0, f"the mask's batch, {count}, needs to divide {folded}")
        tiled = bias if count == folded else bias.repeat(folded // count, 1, 1)
        bias = tiled.unflatten(0, (batch, heads))
    return bias.to(q.device)
