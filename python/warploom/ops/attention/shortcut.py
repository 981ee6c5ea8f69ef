"""The commonest call, dense and without gradients, by the least work for the host."""

import functools
from typing import Any

import torch
from torch import Tensor

from warploom.ops.attention import kernels
from warploom.ops.attention.call import Call
from warploom.ops.attention.parts import Mask
from warploom.ops.fallback import try_native
from warploom.ops.operator import is_direct

_NO_MASK = Mask()


@functools.lru_cache(maxsize=256, typed=True)
def _after_operands(scale: Any, left: Any, right: Any, chunk: Any, align: str) -> tuple[Any, ...]:
    """The fields of a `Call` that follow q, k and v."""
    absent: Any = None
    band = {"left": left, "right": right, "chunk": chunk, "top_left": align == "top_left"}
    return Call(absent, absent, absent, scale=scale, **band)[3:]


def try_shortcut(
    q: Tensor, k: Any, v: Any, mask: Mask | None, scale: float | None, heads_first: bool
) -> Tensor | None:
    """The output, or None if the call needs any more than the kernel."""
    mask = _NO_MASK if mask is None else mask
    if not (
        is_direct((q, k, v))
        and type(q) is type(k) is type(v) is Tensor
        and type(mask) is Mask
        and mask.pattern is None
        and (scale is None or type(scale) is float)
        and q.ndim == v.ndim == 4
        and not (
            torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
        )
        and not torch._C._is_any_autocast_enabled()
    ):
        return None
    out = kernels.empty_out(q, v, heads_first)
    fields = _after_operands(scale, mask.left, mask.right, mask.chunk, mask.align)
    _, refusal = try_native(kernels.native_forward, q, k, v, *fields, out, None, None)
    return None if refusal else out
