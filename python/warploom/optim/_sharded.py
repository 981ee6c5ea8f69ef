"""Applies a function of whole matrices to matrices that are spread over ranks, as DTensors."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard, distribute_tensor


def _split_mesh_axes(matrix: DTensor) -> list[int]:
    mesh = matrix.device_mesh
    return [i for i, x in enumerate(matrix.placements) if not x.is_replicate() and mesh.size(i) > 1]


def count_sharers(matrix: DTensor) -> int:
    """Among how many ranks `map_matrices` deals matrices like this one."""
    axes = _split_mesh_axes(matrix)
    is_simple = len(axes) == 1 and type(matrix.placements[axes[0]]) is Shard
    return matrix.device_mesh.size(axes[0]) if is_simple else 1


def _shares(total: int, ranks: int) -> list[int]:
    """As `torch.chunk` deals them, and so as `Shard` does."""
    most = -(-total // ranks)
    return [max(min(most, total - rank * most), 0) for rank in range(ranks)]


def _exchange(
    sent: list[Tensor], shapes: list[list[int]], group: dist.ProcessGroup
) -> list[Tensor]:
    """Sends one tensor to each rank, and receives one of each shape."""
    sizes = [torch.Size(shape).numel() for shape in shapes]
    received = sent[0].new_empty(sum(sizes))
    flat = torch.cat([tensor.flatten() for tensor in sent])
    dist.all_to_all_single(received, flat, sizes, [tensor.numel() for tensor in sent], group=group)
    return [part.view(shape) for part, shape in zip(received.split(sizes), shapes, strict=True)]


def _map_dealt(function: Callable[[Tensor], Tensor], shards: Tensor, like: DTensor) -> Tensor:
    """Each rank gets a few of the matrices whole, so no work is done twice."""
    (mesh_axis,) = _split_mesh_axes(like)
    group = like.device_mesh.get_group(mesh_axis)
    axis = 1 + like.placements[mesh_axis].dim % 2  # type: ignore[attr-defined]
    counts, widths = _shares(len(shards), group.size()), _shares(like.shape[axis - 1], group.size())

    def shape(count: int, width: int) -> list[int]:
        return [count, width, like.shape[1]] if axis == 1 else [count, like.shape[0], width]

    mine = [shape(counts[group.rank()], width) for width in widths]
    results = function(torch.cat(_exchange(list(shards.split(counts)), mine, group), axis))
    theirs = [shape(count, shards.shape[axis]) for count in counts]
    return torch.cat(_exchange(list(results.split(widths, axis)), theirs, group))


def map_matrices(
    function: Callable[[Tensor], Tensor], shards: Tensor, like: DTensor
) -> list[Tensor]:
    """This rank's shards of `function(matrices)`, from its stacked shards of the matrices."""
    if not _split_mesh_axes(like):
        return list(function(shards))
    if count_sharers(like) > 1:
        return list(_map_dealt(function, shards, like))
    layout = like.device_mesh, like.placements
    spread = [
        DTensor.from_local(x, *layout, shape=like.shape, stride=like.stride()) for x in shards
    ]
    results = function(torch.stack([matrix.full_tensor() for matrix in spread]))
    return [distribute_tensor(x, *layout, src_data_rank=None).to_local() for x in results]
