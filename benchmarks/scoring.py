"""Scores a text with a pretrained model whose attention is replaced."""

from collections.abc import Callable
from typing import Any

import transformers
from torch import Tensor

# Takes q, k and v as [batch, heads, tokens, size], and the scale. Its result has tokens first.
Attend = Callable[[Tensor, Tensor, Tensor, float], Tensor]


def score_with(attend: Attend, model: Any, tokens: Tensor) -> Tensor:
    """The log-probabilities of each next token."""

    def attention(module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, **options: Any) -> Any:
        return attend(q, k, v, options["scaling"]), None

    transformers.AttentionInterface.register("replaced", attention)
    model.set_attn_implementation("replaced")
    logits: Tensor = model(tokens[None], use_cache=False).logits[0, :-1]
    return logits.log_softmax(-1)
