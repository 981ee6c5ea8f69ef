"""Layer norm over the last axis."""

from torch import Tensor

import warploom as wl


def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-6
) -> Tensor:
    return wl.layer_norm(x, weight, bias, eps=eps)


class FusedLayerNorm(wl.nn.LayerNorm):
    def __init__(
        self, normalized_shape: int | tuple[int], affine: bool = True, eps: float = 1e-6
    ) -> None:
        (width,) = (normalized_shape,) if isinstance(normalized_shape, int) else normalized_shape
        super().__init__(width, eps=eps, weight=affine, bias=affine)

    def init_weights(self, *_: object, **__: object) -> None:
        self.reset_parameters()
