"""Partial attention that carries its LSE along, for training."""

import dataclasses
from collections.abc import Callable
from typing import Any

from torch import Tensor

from xformers.ops.fmha._functions import memory_efficient_attention_partial, merge_attentions


@dataclasses.dataclass(eq=False)
class Partial:
    """Attention over some of the keys."""

    _attn: Tensor
    _lse: Tensor

    def is_bmghk(self) -> bool:
        return self._attn.ndim == 5

    def apply(self, fn: Callable[[Tensor], Tensor]) -> "Partial":
        """Rearranges rows and heads. `fn` gets the output, then the LSE as an output of width 1."""
        return Partial(
            fn(self._attn), fn(self._lse.movedim(-1, 1)[..., None])[..., 0].movedim(1, -1)
        )


def memory_efficient_attention_partial_autograd(*arguments: Any, **options: Any) -> Partial:
    """Takes the arguments of `memory_efficient_attention_partial`."""
    return Partial(*memory_efficient_attention_partial(*arguments, **options))


def merge_attentions_autograd(*partials: Partial) -> Tensor:
    """The differentiable output of attention over all the partials' keys."""
    if not partials:
        raise ValueError("No partials to merge")
    return merge_attentions([x._attn for x in partials], [x._lse for x in partials])[0]
