"""Megatron-LM's pairs of collectives. Here a group of None means no parallelism."""

from collections.abc import Callable

from torch import Tensor
from torch.distributed import ProcessGroup

from warploom import distributed


def _optional(function: Callable[[Tensor, ProcessGroup], Tensor]) -> Callable[..., Tensor]:
    def collective(x: Tensor, process_group: ProcessGroup | None) -> Tensor:
        return x if process_group is None else function(x, process_group)

    return collective


copy_to_model_parallel_region = _optional(distributed.copy_to_model_parallel_region)
reduce_from_model_parallel_region = _optional(distributed.reduce_from_model_parallel_region)
gather_from_sequence_parallel_region = _optional(distributed.gather_from_sequence_parallel_region)
scatter_to_sequence_parallel_region = _optional(distributed.scatter_to_sequence_parallel_region)
