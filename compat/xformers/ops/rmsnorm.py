"""RMS norm. Unlike xFormers', all of it is differentiable."""

from torch import Tensor

import warploom as wl


def rms_norm(x: Tensor, weight: Tensor | None, eps: float = 1e-6) -> Tensor:
    return wl.rms_norm(x, weight, eps=eps)


def rms_norm_add(x: Tensor, y: Tensor, weight: Tensor | None, eps: float = 1e-6) -> Tensor:
    """Does `x += y` in place, and returns its norm."""
    return wl.rms_norm_add(x, y, weight, eps=eps)


class RMSNorm(wl.nn.RMSNorm):
    def __init__(self, dim: int, include_weight: bool = True, eps: float = 1e-6) -> None:
        super().__init__(dim, eps=eps, weight=include_weight)

    def increment_and_forward_(self, x: Tensor, y: Tensor) -> Tensor:
        return rms_norm_add(x, y, self.weight, self.eps)
