"""xFormers' int32 caches, as views that warploom reads in place."""

import torch
from torch import Tensor

import warploom as wl


def _with_whole_rows(words: Tensor) -> Tensor:
    return words if words.stride(-1) == 1 else words.contiguous()


def _pairs(words: Tensor) -> Tensor:
    """Each word as its float16 (scale, shift)."""
    return words.unsqueeze(-1).view(torch.float16)


def int4_view(rows: Tensor, groups: int) -> wl.QuantizedKV:
    """A row is one word of (scale, shift) for each group, then eight codes to a word."""
    if not 0 < groups < rows.shape[-1]:
        raise ValueError(
            f"memory_efficient_attention: NUM_GROUPS is {groups}, but an int4 row of "
            f"{rows.shape[-1]} words needs 1 to {rows.shape[-1] - 1}"
        )
    rows = _with_whole_rows(rows)
    return wl.QuantizedKV(rows[..., groups:].view(torch.uint8), _pairs(rows[..., :groups]))


def fp8_view(rows: Tensor, scale_shift: Tensor) -> wl.QuantizedKV:
    """Four codes to a word, and for each row one word of (scale, shift)."""
    return wl.QuantizedKV(_with_whole_rows(rows).view(torch.float8_e4m3fn), _pairs(scale_shift))
