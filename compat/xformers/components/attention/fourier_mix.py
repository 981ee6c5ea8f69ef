"""A Fourier transform in place of attention."""

from typing import Any

from torch import Tensor

from warploom.models._config import Fraction
from warploom.models._mixers import Fourier
from xformers.components.attention.base import ATTENTIONS, Adapted, Attention


class FourierMix(Adapted, Fourier, Attention):
    requires_input_projection = supports_attention_mask = False

    def __init__(self, dropout: Fraction = 0.0, *_: Any, **__: Any) -> None:
        super().__init__(dropout=dropout)

    def forward(self, q: Tensor, *_: Any, **__: Any) -> Tensor:  # type: ignore[override]
        return super().forward(q, q, q)


FourierMixConfig = ATTENTIONS.add("fourier_mix", FourierMix, "FourierMixConfig")
