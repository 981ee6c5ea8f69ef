"""Reversible pairs of layers, over the two halves of the last axis."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from warploom.models._reversible import Step, run_reversibly
from xformers.components.residual import call_layer


class Deterministic(nn.Module):
    """Only a level of the keys: the native steps replay the generators."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, *inputs: Tensor, **options: Any) -> Any:
        return call_layer(self.net, inputs, **options)

    def step(self, options: Mapping[str, Any] | None) -> Step:
        tensors = [x for x in (options or {}).values() if isinstance(x, Tensor)]
        return Step(functools.partial(self, **(options or {})), [*self.parameters(), *tensors])


def _run(steps: Sequence[Step], x: Tensor, axis: int = -1) -> Tensor:
    return torch.cat(run_reversibly(steps, *x.chunk(2, axis)), axis)


class ReversibleBlock(nn.Module):
    def __init__(self, f: nn.Module, g: nn.Module, split_dim: int = -1) -> None:
        super().__init__()
        self.f, self.g, self.split_dim = Deterministic(f), Deterministic(g), split_dim

    def forward(self, x: Tensor, f_args: Any = None, g_args: Any = None) -> Tensor:
        return _run([self.f.step(f_args), self.g.step(g_args)], x, self.split_dim)


class ReversibleSequence(nn.Module):
    def __init__(self, blocks: Iterable[Any]) -> None:
        super().__init__()
        self.blocks: Any = nn.ModuleList(ReversibleBlock(f, g) for f, g in blocks)

    def forward(
        self, x: Tensor, arg_route: Sequence[bool] = (True, False), **options: Any
    ) -> Tensor:
        """`arg_route` says whether each f, and each g, gets the options."""
        for_f, for_g = (options if is_routed else None for is_routed in arg_route)
        return _run([s for b in self.blocks for s in (b.f.step(for_f), b.g.step(for_g))], x)
