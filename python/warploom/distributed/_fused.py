"""Linear layers whose products overlap the transfers of sequence parallelism."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from warploom._types import require_integer, require_tensor
from warploom.distributed import _products
from warploom.distributed._peers import TIMEOUT_S, Group, check_timeout
from warploom.ops.attention.lowering import autocast

Tensors = Tensor | Sequence[Tensor]


class _Options(NamedTuple):
    group: ProcessGroup | None
    stripes: int
    timeout_s: float = TIMEOUT_S
    x_scale: Tensor | None = None
    weight_scales: Tensors | None = None
    dtype: torch.dtype | None = None
    out: Tensors | None = None


def _listed(op: str, name: str, given: Tensors | None, count: int | None = None) -> list[Tensor]:
    if given is None:
        return []
    tensors = list(given) if isinstance(given, (list, tuple)) else [given]
    for tensor in tensors:
        require_tensor(op, name, tensor)
    if count is not None and len(tensors) != count:
        raise ValueError(f"{op}: {name} has {len(tensors)} tensors, but weight has {count}")
    return tensors  # type: ignore[return-value]


def _fill(op: str, outs: list[Tensor], results: list[Tensor]) -> list[Tensor]:
    for out, result in zip(outs, results, strict=True):
        if out.shape != result.shape:
            raise ValueError(
                f"{op}: out has shape {list(out.shape)}, but needs {list(result.shape)}"
            )
    return [out.copy_(result) for out, result in zip(outs, results, strict=True)]


def _run(op: str, x: Tensor, weight: Tensors, options: _Options) -> Any:
    require_tensor(op, "the input", x)
    weights = [autocast(w) for w in _listed(op, "weight", weight)]
    if not weights:
        raise ValueError(f"{op}: there is no weight")
    scales = _listed(op, "scale_weight", options.weight_scales, len(weights))
    outs = _listed(op, "out", options.out, len(weights))
    if (options.x_scale is None) != (not scales):
        raise ValueError(f"{op}: the input and the weights need scales together, or not at all")
    x = autocast(x)
    if scales and torch.is_grad_enabled():
        scaled = (x, options.x_scale, *weights, *scales)
        if any(tensor is not None and tensor.requires_grad for tensor in scaled):
            raise ValueError(f"{op}: scaled operands have no gradient: use torch.no_grad()")
    dtype = options.dtype or (outs[0].dtype if outs else torch.bfloat16 if scales else x.dtype)
    group = Group.of(op, options.group)
    operator = _products.gather_linear if op == _products.GATHER else _products.linear_scatter
    transfer = group.size, options.stripes, group.name, check_timeout(op, options.timeout_s)
    results = operator(x, weights, options.x_scale, scales, dtype, *transfer)
    results = _fill(op, outs, results) if outs else results
    return results[0] if isinstance(weight, Tensor) else results


def _stripes(op: str, count: int) -> int:
    require_integer(op, "num_stripes", count)
    if count < 1:
        raise ValueError(f"{op}: num_stripes is {count}, but needs to be at least 1")
    return count


def fused_allgather_and_linear(
    scattered_input: Tensor,
    weight: Tensors,
    *,
    group: ProcessGroup | None = None,
    out: Tensors | None = None,
    num_stripes: int = 1,
    timeout_s: float = TIMEOUT_S,
    scale_scattered_input: Tensor | None = None,
    scale_weight: Tensors | None = None,
    out_dtype: torch.dtype | None = None,
) -> Any:
    """`linear` of all ranks' inputs, joined on axis 0. Each share is multiplied as it arrives.

    Args:
        scattered_input: [rows, ..., inputs], of one shape on all ranks.
        weight: This rank's [outputs, inputs]. A list gives a list, for the same transfer.
        out: Receives a copy of the result.
        num_stripes: The pieces in which a share travels, of which at most 8 are used.
        timeout_s: How long to wait for another rank, unless the group's own time-out is shorter.
        scale_scattered_input, scale_weight: For float8 operands, which have no gradient. Each is
            one number, or one for each row, and may differ between ranks.
        out_dtype: By default the input's, or bfloat16 for float8.
    """
    op, scales = _products.GATHER, (scale_scattered_input, scale_weight)
    options = _Options(group, _stripes(op, num_stripes), timeout_s, *scales, out_dtype, out)
    return _run(op, scattered_input, weight, options)


def fused_linear_and_reducescatter(
    gathered_input: Tensor,
    weight: Tensors,
    *,
    group: ProcessGroup | None = None,
    out: Tensors | None = None,
    num_stripes: int = 1,
    timeout_s: float = TIMEOUT_S,
    scale_gathered_input: Tensor | None = None,
    scale_weight: Tensors | None = None,
    out_dtype: torch.dtype | None = None,
) -> Any:
    """This rank's share, on axis 0, of the sum of all ranks' `linear`. Each leaves as it is made.

    The ranks' count must divide axis 0. The arguments are as for `fused_allgather_and_linear`.
    """
    op, scales = _products.SCATTER, (scale_gathered_input, scale_weight)
    options = _Options(group, _stripes(op, num_stripes), timeout_s, *scales, out_dtype, out)
    return _run(op, gathered_input, weight, options)


def sequence_parallel_leading_matmul(
    x: Tensor, ws: Sequence[Tensor], *, fuse: bool = True, process_group: ProcessGroup | None = None
) -> list[Tensor]:
    """`fused_allgather_and_linear` for weights [inputs, outputs]. Only `fuse` overlaps."""
    weights = [w.t() for w in ws]
    outs: list[Tensor] = _run(_products.GATHER, x, weights, _Options(process_group, int(fuse)))
    return outs


def sequence_parallel_trailing_matmul(
    x: Tensor, w: Tensor, *, fuse: bool = True, process_group: ProcessGroup | None = None
) -> Tensor:
    """`fused_linear_and_reducescatter` for a weight [inputs, outputs]. Only `fuse` overlaps."""
    out: Tensor = _run(_products.SCATTER, x, w.t(), _Options(process_group, int(fuse)))
    return out
