"""The interface of attentions, and how a native mechanism comes to have it."""

from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.nn import functional

from xformers.components._native import Renamed, require
from xformers.components._registry import Configurable, Registry
from xformers.components.attention._masks import from_native, to_bias, to_native


@dataclass
class AttentionConfig:
    name: str
    dropout: float


class Attention(Configurable):
    """A subclass sets the flags that differ, and `forward(q, k, v, ...)`."""

    requires_input_projection = True
    requires_head_dimension = False  # Otherwise heads are folded into the batch.
    requires_separate_masks = False
    requires_same_k_q_dimensions = False
    requires_skip_multi_head = False
    requires_squared_context = False
    supports_attention_mask = True
    supports_key_padding_mask = False

    def __init__(self, dropout: float | None = None, *_: Any, **__: Any) -> None:
        super().__init__()

    @staticmethod
    def _maybe_pad_sequence(x: Tensor, mask: Any) -> Tensor:
        missing = mask.shape[-1] - x.shape[-2]
        require(missing >= 0, f"got {x.shape[-2]} tokens, but the mask is for {mask.shape[-1]}")
        return functional.pad(x, (0, 0, 0, missing)) if missing else x


ATTENTIONS = Registry(Attention, AttentionConfig)


class Adapted(Renamed):
    """Stands before a native mechanism, which stands before `Attention`."""

    KEYS: ClassVar = {"dropout": "attn_drop"}
    # xFormers' state dicts hold nothing but weights.
    get_extra_state, set_extra_state = nn.Module.get_extra_state, nn.Module.set_extra_state

    def forward(  # type: ignore[override]
        self, q: Tensor, k: Tensor, v: Tensor, att_mask: Any = None, *_: Any, **__: Any
    ) -> Tensor:
        return self._attend(q, k, v, att_mask)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, att_mask: Any) -> Tensor:
        native_q, native_k, native_v = to_native(q), to_native(k), to_native(v)
        mask = self._mask_of(att_mask, native_q, native_k)
        bias = to_bias(mask, native_q, k.shape[-2])
        return from_native(super().forward(native_q, native_k, native_v, bias=bias), q)

    def _mask_of(self, mask: Any, q: Tensor, k: Tensor) -> Any:
        """The mask that applies. Called by itself, an attention ignores one that it cannot."""
        return mask if self.supports_attention_mask else None


class AdaptedMixer(Renamed):
    """Stands before a native layer that mixes the tokens of a square grid."""

    requires_input_projection = supports_attention_mask = False
    requires_same_k_q_dimensions = requires_skip_multi_head = requires_squared_context = True

    def forward(self, q: Tensor, *_: Any, **__: Any) -> Any:
        return super().forward(q)
