"""Policies, which say what a checkpoint keeps."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointPolicy

from warploom.memory._dispatch import Dispatch

Policy = Callable[..., bool | CheckpointPolicy] | Collection[Any] | None

# Matrix products and attention. Whoever registers another such operator adds its name.
KEPT_BY_DEFAULT = {
    "aten.mm",
    "aten.addmm",
    "aten.bmm",
    "aten.baddbmm",
    "aten._scaled_mm",
    "aten._grouped_mm",
    "aten._scaled_dot_product_cudnn_attention",
    "aten._scaled_dot_product_efficient_attention",
    "aten._scaled_dot_product_flash_attention",
    "aten._scaled_dot_product_flash_attention_for_cpu",
    "warploom.attention",
    "warploom.eight_bit_linear",
    "warploom.gather_linear",
    "warploom.int4_linear",
    "warploom.linear",
    "warploom.linear_scatter",
    "warploom.ring_attention",
    "warploom.swiglu",
    "warploom.tiled_matmul",
}

_KEEPS = (True, CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE)


@dataclasses.dataclass(frozen=True)
class PolicyContext:
    """A policy's first argument."""

    occurrence: int  # How often this operator has already run in the checkpointed function.
    is_recompute: bool = False


class Occurrences:
    """Numbers each operator's calls apart, since the two passes differ in their views and casts."""

    def __init__(self) -> None:
        self._counts: dict[Any, int] = {}

    def next(self, op: Any) -> int:
        count = self._counts.get(op, 0)
        self._counts[op] = count + 1
        return count


def as_function(policy: Policy) -> Callable[..., Any]:
    operators = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)
    if callable(policy) and not isinstance(policy, operators):
        return policy
    listed = KEPT_BY_DEFAULT if policy is None else policy
    if not isinstance(listed, list | tuple | set | frozenset) or not all(
        isinstance(entry, (str, *operators)) for entry in listed
    ):
        raise TypeError(
            f"checkpoint: policy_fn is {policy!r}, but needs a function, "
            "or a list of operators or their names"
        )
    names = {str(entry) for entry in listed}
    return lambda _, op, /, *args, **kwargs: str(op) in names or str(op.overloadpacket) in names


class Chooser:
    """Asks a policy about those calls that a recomputation may skip."""

    def __init__(self, policy: Policy, replays_draws: bool) -> None:
        self._policy, self._replays_draws = as_function(policy), replays_draws

    def keeps(self, call: Dispatch, occurrence: int) -> bool:
        if not call.can_skip(replays_draws=self._replays_draws):
            return False
        return self._policy(PolicyContext(occurrence), call.op, *call.args, **call.kwargs) in _KEEPS
