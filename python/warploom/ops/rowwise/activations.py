"""The activations by name, and their definitions in plain PyTorch."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional


def _smelu(x: Tensor) -> Tensor:
    return torch.where(x >= 2, x, (x.clamp(-2, 2) + 2).square() / 8)


# In the order of the C++ enumeration.
_PLAIN: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "relu": torch.relu,
    "leaky_relu": functional.leaky_relu,
    "squared_relu": lambda x: x.relu().square(),
    "star_relu": lambda x: 0.8944 * x.relu().square() - 0.4472,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "smelu": _smelu,
    "silu": functional.silu,
}
NAMES = tuple(_PLAIN)


def code_of(name: str | None, op: str = "warploom") -> int:
    if name not in NAMES:
        raise ValueError(f"{op}: activation is {name!r}, but needs to be one of {NAMES}")
    return NAMES.index(name)


def plain(x: Tensor, name: str | None) -> Tensor:
    return _PLAIN[name](x)
