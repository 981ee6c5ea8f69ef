"""Products that overlap an all-gather or a reduce-scatter."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from warploom import distributed
from warploom.distributed._peers import TIMEOUT_S, Group, Peers, check_timeout, describe
from warploom.distributed._pipeline import gather_and_consume, produce_and_scatter

Matmul = Callable[[list[Tensor], int, Callable[[], Any]], None]

_SHARED_KEYWORDS = ("out", "timeout_s", "scale_weight", "out_dtype")


def _public(op: str, options: dict[str, Any], *names: str) -> dict[str, Any]:
    """Drops the keywords that only tuned xFormers' own kernels."""
    for name in options:
        if name not in (*names, "num_stripes") and not name.startswith("_"):
            raise TypeError(f"{op}() got an unexpected keyword argument {name!r}")
    return {name: value for name, value in options.items() if name in names}


def fused_allgather_and_linear(
    scattered_input: Tensor, weight: Tensor | list[Tensor], *, group: ProcessGroup, **options: Any
) -> Any:
    op = "fused_allgather_and_linear"
    options = _public(op, options, *_SHARED_KEYWORDS, "scale_scattered_input")
    return distributed.fused_allgather_and_linear(scattered_input, weight, group=group, **options)


def fused_linear_and_reducescatter(
    gathered_input: Tensor, weight: Tensor | list[Tensor], *, group: ProcessGroup, **options: Any
) -> Any:
    op = "fused_linear_and_reducescatter"
    options = _public(op, options, *_SHARED_KEYWORDS, "scale_gathered_input")
    return distributed.fused_linear_and_reducescatter(
        gathered_input, weight, group=group, **options
    )


def _meet(op: str, shares: list[Tensor], group: ProcessGroup, options: dict[str, Any]) -> Peers:
    timeout_s = _public(op, options, "timeout_s").get("timeout_s", TIMEOUT_S)
    peers = Peers(op, Group.of(op, group).name, check_timeout(op, timeout_s))
    peers.agree(", ".join(describe(share=share) for share in shares))
    return peers


def _on_current_stream(my_matmul: Matmul) -> Callable[..., None]:
    def work(tensors: list[Tensor], rank: int, _: Any) -> None:
        device = tensors[0].device
        my_matmul(
            tensors,
            rank,
            lambda: torch.cuda.current_stream(device) if device.type == "cuda" else None,
        )

    return work


def fused_allgather_and_anything(
    scattered_inputs: list[Tensor], my_matmul: Matmul, *, group: ProcessGroup, **options: Any
) -> None:
    """`my_matmul(tensors, rank, stream_factory)` reads each rank's inputs as they arrive."""
    peers = _meet("fused_allgather_and_anything", scattered_inputs, group, options)
    gather_and_consume(peers, [x.detach() for x in scattered_inputs], _on_current_stream(my_matmul))


def fused_anything_and_reducescatter(
    my_matmul: Matmul, scattered_outputs: list[Tensor], *, group: ProcessGroup, **options: Any
) -> None:
    """`my_matmul(tensors, rank, stream_factory)` fills this rank's terms of each rank's sums."""
    peers = _meet("fused_anything_and_reducescatter", scattered_outputs, group, options)
    produce_and_scatter(peers, _on_current_stream(my_matmul), scattered_outputs)
