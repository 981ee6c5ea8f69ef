"""Linear layers whose weights are spread over ranks, as in Megatron-LM."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.nn import functional

from warploom.distributed import _fused
from warploom.distributed._collectives import collective
from warploom.distributed._peers import Group

Initialiser = Callable[[Tensor], Any]


class _ParallelLinear(nn.Module):
    def __init__(self, group: ProcessGroup | None, sequence_parallel: bool, fuse: bool) -> None:
        super().__init__()
        self.process_group, self.sequence_parallel = group, sequence_parallel
        self.fuse_sequence_parallel = fuse
        _, self._rank, self._ranks = Group.of(type(self).__name__, group)

    def _share(self, shape: tuple[int, int], axis: int, initialise: Initialiser) -> nn.Parameter:
        """With one seed, the ranks' shares make up the same matrix however many there are."""
        if shape[axis] % self._ranks:
            raise ValueError(
                f"{type(self).__name__}: {('out', 'in')[axis]}_features is {shape[axis]}, "
                f"which {self._ranks} ranks do not divide"
            )
        whole = torch.empty(shape)
        initialise(whole)
        share = whole.unflatten(axis, (shape[axis] // self._ranks, self._ranks))
        return nn.Parameter(share.select(axis + 1, self._rank).contiguous())

    def _collective(self, kind: str, x: Tensor) -> Tensor:
        return collective(type(self).__name__, kind, x, self.process_group)


class ColumnParallelLinear(_ParallelLinear):
    """Several linear layers on one input. Of n ranks, rank r computes outputs r, r + n, ...

    Args:
        out_features: One count for each layer. The result is a list too.
        gather_output: Gives every rank all outputs, in order.
        init_method: Fills each whole weight. Biases start at 0.
        sequence_parallel: The input is this rank's share of axis 0, rather than a copy.
    """

    def __init__(
        self,
        in_features: int,
        out_features: list[int],
        *,
        process_group: ProcessGroup | None = None,
        bias: bool = True,
        gather_output: bool = True,
        init_method: Initialiser = nn.init.xavier_normal_,
        sequence_parallel: bool = False,
        fuse_sequence_parallel: bool = True,
    ) -> None:
        if not isinstance(out_features, list):
            raise TypeError(
                f"ColumnParallelLinear: out_features is {out_features!r}, but needs to be a list"
            )
        super().__init__(process_group, sequence_parallel, fuse_sequence_parallel)
        self.in_features, self.out_features = in_features, list(out_features)
        self.gather_output = gather_output
        self.weights = nn.ParameterList(
            self._share((count, in_features), 0, init_method) for count in out_features
        )
        self.biases = nn.ParameterList(torch.zeros(len(w)) for w in self.weights if bias)

    def forward(self, x: Tensor) -> list[Tensor]:
        if self.sequence_parallel:
            outs = _fused.sequence_parallel_leading_matmul(
                x,
                [weight.t() for weight in self.weights],
                fuse=self.fuse_sequence_parallel,
                process_group=self.process_group,
            )
        else:
            x = self._collective("copy", x)
            outs = [functional.linear(x, weight) for weight in self.weights]
        if len(self.biases):
            outs = [out + bias.to(out.dtype) for out, bias in zip(outs, self.biases, strict=True)]
        if self.gather_output:
            outs = [
                self._collective("replicate", out[None]).movedim(0, -1).flatten(-2) for out in outs
            ]
        return outs


class RowParallelLinear(_ParallelLinear):
    """A linear layer of which rank r of n takes inputs r, r + n, ... The results are summed.

    Args:
        input_is_parallel: The input holds only those, as `ColumnParallelLinear` leaves them.
        init_method: Fills the whole weight. The bias starts at 0.
        sequence_parallel: Returns this rank's share of axis 0, rather than all of it.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        process_group: ProcessGroup | None = None,
        bias: bool = True,
        input_is_parallel: bool = False,
        init_method: Initialiser = nn.init.xavier_normal_,
        sequence_parallel: bool = False,
        fuse_sequence_parallel: bool = True,
    ) -> None:
        super().__init__(process_group, sequence_parallel, fuse_sequence_parallel)
        self.in_features, self.out_features = in_features, out_features
        self.input_is_parallel = input_is_parallel
        self.weight = self._share((out_features, in_features), 1, init_method)
        self.bias = nn.Parameter(torch.zeros(out_features)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        if not self.input_is_parallel:
            by_rank = x.unflatten(-1, (self.weight.shape[1], self._ranks)).movedim(-1, 0)
            x = self._collective("split", by_rank)[0]
        if self.sequence_parallel:
            out = _fused.sequence_parallel_trailing_matmul(
                x,
                self.weight.t(),
                fuse=self.fuse_sequence_parallel,
                process_group=self.process_group,
            )
        else:
            out = self._collective("all_reduce", functional.linear(x, self.weight))
        if self.bias is None:
            return out
        # Where each rank sees only some rows, the bias's gradient has to be summed.
        bias = self._collective("copy", self.bias) if self.sequence_parallel else self.bias
        return out + bias.to(out.dtype)
