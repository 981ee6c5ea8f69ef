"""Selective checkpointing, over `warploom.memory`."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from warploom import memory
from warploom.memory import (
    _checkpoint,
    _plan,
    _policy,
    get_optimal_checkpoint_policy,
    list_operators,
)
from warploom.memory._policy import Policy
from xformers.ops.fmha import _torch_ops

__all__ = [
    "checkpoint",
    "get_optimal_checkpoint_policy",
    "list_operators",
    "selective_checkpoint_context_fn",
    "selective_checkpoint_wrapper",
]

_policy.KEPT_BY_DEFAULT.update(
    map(str, (_torch_ops.FLASH_FORWARD, _torch_ops.FLASH3_FORWARD, _torch_ops.CUTLASS_FORWARD))
)


def _without_context(policy: Callable[..., Any], _: Any, /, *args: Any, **kwargs: Any) -> Any:
    return policy(*args, **kwargs)


def _adapted(policy: Policy) -> Policy:
    """A function whose first parameter is named `func` takes no context."""
    if callable(policy) and next(iter(inspect.signature(policy).parameters), None) == "func":
        return functools.partial(_without_context, policy)
    return policy


def _contexts(policy: Policy, replays_draws: bool) -> tuple[Any, Any]:
    return _checkpoint.make_contexts(_adapted(policy), replays_draws)


def selective_checkpoint_context_fn(policy_fn: Policy = None) -> tuple[Any, Any]:
    return memory.selective_checkpoint_context_fn(_adapted(policy_fn))


def checkpoint(
    function: Callable[..., Any],
    *args: Any,
    preserve_rng_state: bool = True,
    policy_fn: Policy = None,
    **kwargs: Any,
) -> Any:
    context_fn = functools.partial(_contexts, policy_fn, preserve_rng_state)
    return _checkpoint.run_checkpointed(
        function, args, kwargs, context_fn=context_fn, preserve_rng_state=preserve_rng_state
    )


def selective_checkpoint_wrapper(
    module: torch.nn.Module, memory_budget: float | None = None, policy_fn: Policy = None
) -> torch.nn.Module:
    return memory.selective_checkpoint_wrapper(module, memory_budget, _adapted(policy_fn))


def _optimize_runtime_with_given_memory(
    memory: Tensor,
    runtimes: Tensor,
    max_memory: float,
    view_like_ops: Sequence[int],
    inplace_ops: Sequence[tuple[int, int]],
    random_ops: Sequence[int],
    force_store_random: bool,
) -> Tensor:
    """1 for each operator to keep. An in-place one that is its own parent writes to an input."""
    own_parents = [op for op, parent in inplace_ops if op == parent]
    kept = _plan.solve(
        runtimes.tolist(),
        memory.tolist(),
        float(max_memory),
        kept=[*own_parents, *(random_ops if force_store_random else ())],
        recomputed=[*view_like_ops, *(() if force_store_random else random_ops)],
        ties=inplace_ops,
    )
    choice = torch.zeros(len(memory), dtype=torch.float64)
    choice[kept] = 1
    return choice
