"""Reversible residual layers (Gomez and others, 2017), which keep no activations.

Each step turns two streams (a, b) into (b, a + f(b)). The backward pass undoes them in turn.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import get_device_states, set_device_states


class Step(NamedTuple):
    function: Callable[[Tensor], Tensor]
    # Its parameters, and any other tensor that it reads and that may need a gradient.
    reads: Sequence[Tensor]


class _Conditions:
    """The generators and autocast as a step met them."""

    def __init__(self, x: Tensor) -> None:
        self.kind = x.device.type
        self.host_state = torch.get_rng_state()
        self.devices, self.device_states = get_device_states(x)
        self.autocast = torch.get_autocast_dtype(self.kind), torch.is_autocast_enabled(self.kind)

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        kind = self.kind if self.devices else "cuda"  # With no devices, any kind forks the host's.
        with torch.random.fork_rng(self.devices, device_type=kind):
            torch.set_rng_state(self.host_state)
            set_device_states(self.devices, self.device_states, device_type=kind)
            # Autocast's cache may hold the forward pass's casts, which had no gradient.
            with (
                torch.autocast(self.kind, *self.autocast, cache_enabled=False),
                torch.enable_grad(),
            ):
                yield


class _Reversible(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, steps: Sequence[Step], a: Tensor, b: Tensor, *learned: Tensor
    ) -> tuple[Tensor, Tensor]:
        ctx.steps, ctx.conditions, ctx.learned = steps, [], learned
        for step in steps:
            ctx.conditions.append(_Conditions(b))
            a, b = b, a + step.function(b)
        ctx.save_for_backward(a, b, *learned)  # So that autograd notices a change in place.
        return a, b

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_a: Tensor, grad_b: Tensor) -> tuple[Tensor | None, ...]:
        a, b, *_ = ctx.saved_tensors
        totals: dict[Tensor, Tensor | None] = dict.fromkeys(ctx.learned)
        for step, conditions in zip(reversed(ctx.steps), reversed(ctx.conditions), strict=True):
            read = [x for x in dict.fromkeys(step.reads) if x in totals]
            source = a.detach().requires_grad_()
            with conditions.restored():
                update = step.function(source)
            through, *grads = torch.autograd.grad(
                update, [source, *read], grad_b.to(update.dtype), materialize_grads=True
            )
            for x, grad in zip(read, grads, strict=True):
                total = totals[x]
                totals[x] = grad if total is None else total + grad
            a, b, grad_a, grad_b = b - update, a, grad_b, grad_a + through
        return None, grad_a, grad_b, *totals.values()


def run_reversibly(steps: Sequence[Step], a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    if a.is_meta or not torch.is_grad_enabled():
        for step in steps:
            a, b = b, a + step.function(b)
        return a, b
    # As inputs of the function, parameters get their gradients from autograd like any others.
    learned = dict.fromkeys(x for step in steps for x in step.reads if x.requires_grad)
    a, b = _Reversible.apply(steps, a, b, *learned)
    return a, b
