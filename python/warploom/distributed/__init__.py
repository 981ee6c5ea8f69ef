"""One model on many devices, over `torch.distributed`."""

from typing import Any

from warploom.distributed._collectives import (
    copy_to_model_parallel_region,
    gather_from_sequence_parallel_region,
    reduce_from_model_parallel_region,
    scatter_to_sequence_parallel_region,
)
from warploom.distributed._context import ContextParallel
from warploom.distributed._fused import (
    fused_allgather_and_linear,
    fused_linear_and_reducescatter,
    sequence_parallel_leading_matmul,
    sequence_parallel_trailing_matmul,
)
from warploom.distributed._ipc import IPCPipe, init_ipc
from warploom.distributed._layers import ColumnParallelLinear, RowParallelLinear
from warploom.distributed._peers import PeerError

__all__ = [
    "ColumnParallelLinear",
    "ContextParallel",
    "IPCPipe",
    "PeerError",
    "RowParallelLinear",
    "SwiGLUParallel",
    "copy_to_model_parallel_region",
    "fused_allgather_and_linear",
    "fused_linear_and_reducescatter",
    "gather_from_sequence_parallel_region",
    "init_ipc",
    "reduce_from_model_parallel_region",
    "scatter_to_sequence_parallel_region",
    "sequence_parallel_leading_matmul",
    "sequence_parallel_trailing_matmul",
]


def __getattr__(name: str) -> Any:
    if name != "SwiGLUParallel":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from warploom.distributed._swiglu import SwiGLUParallel  # DTensor is slow to import.

    return SwiGLUParallel
