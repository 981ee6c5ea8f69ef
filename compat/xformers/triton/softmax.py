"""Softmax over the last axis, with an additive mask and the causal rule."""

from torch import Tensor

import warploom as wl


def softmax(x: Tensor, mask: Tensor | None = None, causal: bool = False) -> Tensor:
    return wl.softmax(x, mask=mask, causal=causal)


def log_softmax(x: Tensor, mask: Tensor | None = None, causal: bool = False) -> Tensor:
    return wl.log_softmax(x, mask=mask, causal=causal)
