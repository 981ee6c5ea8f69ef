"""Attention estimated by random features."""

from typing import Any

from torch import Tensor

from warploom.models._config import Count, Fraction, checked
from warploom.models._favor import FeatureAttention, default_features
from xformers.components._native import require
from xformers.components.attention.base import ATTENTIONS, Adapted, Attention
from xformers.components.attention.feature_maps import FeatureMapType, SMHyperbolic, SMOrf, SMReg

_FEATURE_MAPS = dict(zip(FeatureMapType, (SMOrf, SMHyperbolic, SMReg), strict=True))


class FavorAttention(Adapted, FeatureAttention, Attention):
    """A config says `feature_map` for `feature_map_type`."""

    supports_attention_mask = False

    def __init__(
        self,
        causal: bool = False,
        dropout: Fraction = 0.0,
        dim_features: Count | None = None,
        dim_head: Count | None = None,
        iter_before_redraw: Count | None = None,
        feature_map_type: FeatureMapType = FeatureMapType.SMReg,
        normalize_inputs: bool = False,
        *_: Any,
        feature_map: FeatureMapType | None = None,
        **__: Any,
    ) -> None:
        require(dim_features or dim_head, "favor attention needs dim_features or dim_head")
        super().__init__(causal=causal, dropout=dropout)
        self.dim_features = dim_features or default_features(int(dim_head or 1))
        self.feature_map_type = checked(
            feature_map or feature_map_type, FeatureMapType, "feature_map"
        )
        kind = _FEATURE_MAPS[self.feature_map_type]
        self.feature_map = kind(self.dim_features, iter_before_redraw, normalize_inputs)

    def logarithms(self, q: Tensor, k: Tensor) -> list[Tensor]:
        return self.feature_map.logarithms(q, k)


FavorAttentionConfig = ATTENTIONS.add("favor", FavorAttention, "FavorAttentionConfig")
