"""Large-kernel convolutions in place of attention."""

from typing import Any, ClassVar

from warploom.models import _mixers
from warploom.models._config import Count
from xformers.components.attention.base import ATTENTIONS, AdaptedMixer, Attention


class Visual(AdaptedMixer, _mixers.Visual, Attention):  # type: ignore[misc]
    KEYS: ClassVar = {
        "first": "block.0",
        "activation": "block.1",
        "near": "block.2.conv0",
        "far": "block.2.conv_spatial",
        "across": "block.2.conv1",
        "last": "block.3",
    }

    def __init__(self, dim_model: Count, *_: Any, **__: Any) -> None:
        super().__init__(width=dim_model)


VisualAttentionConfig = ATTENTIONS.add("visual", Visual, "VisualAttentionConfig")
