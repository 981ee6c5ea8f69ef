"""Checks that all ranks run together. Each has the same seed, and so knows the whole problem."""

import dataclasses

import torch
import torch.distributed as dist

from harness.compare import assert_within_rule

UNFINISHED = "It did not finish."


@dataclasses.dataclass
class World:
    rank: int
    size: int
    device: str
    group: dist.ProcessGroup

    def share(self, x, dim=0):
        return x.chunk(self.size, dim)[self.rank]

    def random(self, *shape, dtype=torch.float32):
        return torch.randn(*shape).to(self.device, dtype)

    def total(self, x):
        dist.all_reduce(x := x.clone(), group=self.group)
        return x


def leaves(*tensors):
    return [x.detach().clone().requires_grad_() for x in tensors]


def both_passes(function, inputs, grads):
    """The outputs, and then the gradients of the inputs."""
    inputs = leaves(*inputs)
    outs = function(*inputs)
    outs = [outs] if torch.is_tensor(outs) else list(outs)
    grads = [grad.to(out.dtype) for grad, out in zip(grads, outs, strict=True)]
    return [*outs, *torch.autograd.grad(outs, inputs, grads)]


def assert_shares(world, ours, plain, inputs, grads, dims):
    """`ours` on shares gives the shares of `plain` on the whole, by the error rule.

    `dims` says how each output and then each input is cut: along an axis, or None for not at all.
    """

    def shares(tensors, dims):
        return [x if d is None else world.share(x, d) for x, d in zip(tensors, dims, strict=True)]

    count = len(grads)
    found = both_passes(ours, shares(inputs, dims[count:]), shares(grads, dims[:count]))
    truth = shares(both_passes(plain, [x.double() for x in inputs], grads), dims)
    yardstick = shares(both_passes(plain, inputs, grads), dims)
    for index, results in enumerate(zip(found, truth, yardstick, strict=True)):
        assert_within_rule(f"result {index}", *results)
