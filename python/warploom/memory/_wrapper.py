"""A module that checkpoints every call of another."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import ActivationWrapper

from warploom._types import wrong_type
from warploom.memory._checkpoint import checkpoint
from warploom.memory._plan import Plan, check_budget
from warploom.memory._policy import Policy, as_function
from warploom.memory._profile import profile


class SelectiveCheckpointWrapper(ActivationWrapper):
    """Its base keeps the keys of the state dict, and is the wrapper that FSDP sees through."""

    def __init__(
        self, module: torch.nn.Module, memory_budget: float | None, policy_fn: Policy
    ) -> None:
        super().__init__(module)
        self.memory_budget, self.policy_fn = memory_budget, policy_fn

    @torch._disable_dynamo  # Unlike `torch.compiler.disable`, it imports the compiler lazily.
    def _plan(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        assert self.memory_budget is not None
        # Every rank profiles, since the module may communicate. They must then skip alike.
        plans = [Plan(profile(self._checkpoint_wrapped_module, args, kwargs), self.memory_budget)]
        if dist.is_available() and dist.is_initialized():
            dist.broadcast_object_list(plans, src=0)
        self.policy_fn = plans[0]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        module = self._checkpoint_wrapped_module
        if not torch.is_grad_enabled():
            return module(*args, **kwargs)
        if self.policy_fn is None:
            self._plan(args, kwargs)
        return checkpoint(module, *args, policy_fn=self.policy_fn, **kwargs)


def selective_checkpoint_wrapper(
    module: torch.nn.Module, memory_budget: float | None = None, policy_fn: Policy = None
) -> torch.nn.Module:
    """Checkpoints `module` by a policy, or by the best one for a budget. State dict keys stay.

    A budget is planned for at the first call with gradients enabled. Under `torch.distributed`,
    every rank must make that call, and all take rank 0's plan.
    """
    if not isinstance(module, torch.nn.Module):
        raise wrong_type("selective_checkpoint_wrapper", "module", module, "an nn.Module")
    as_function(policy_fn)  # Refuses a bad one now, rather than at the first step of training.
    if (memory_budget is None) == (policy_fn is None):
        raise ValueError("selective_checkpoint_wrapper: give one of memory_budget and policy_fn")
    if memory_budget is not None:
        check_budget(memory_budget)
    return SelectiveCheckpointWrapper(module, memory_budget, policy_fn)
