"""`warploom.apply_rope` and `warploom.append_to_cache`."""

from typing import Any

import torch
from torch import Tensor

from warploom.ops.attention.call import TABLES
from warploom.ops.attention.lowering import lower_table, moved_table
from warploom.ops.attention.parts import Sequences
from warploom.ops.attention.quantized import QuantizedKV
from warploom.ops.rope import operators
from warploom.ops.rope.call import Rope, fields_of

_NO_ROPE = fields_of(Rope(size=0))


def _lower_positions(positions: Tensor | None, x: Tensor) -> Tensor | None:
    if positions is None:
        return None
    positions = moved_table(positions, x.device)
    # A shape that does not fit stays as it is, for C++ to name.
    fits = x.ndim == 4 and positions.shape in ((x.shape[1],), (1, x.shape[1]))
    return positions.expand(x.shape[:2]) if fits else positions


def apply_rope(x: Tensor, rope: Rope, *, positions: Tensor | None = None) -> Tensor:
    """Rotates queries or keys. It is differentiable, and saves no activation.

    Args:
        x: [batch, tokens, heads, head size], with any strides.
        positions: int32 or int64, [tokens] or [batch, tokens]. By default 0, 1, 2, ...
    """
    out: Tensor = operators.rotate(x, _lower_positions(positions, x), *fields_of(rope), False)
    return out


def append_to_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    k_cache: Tensor | QuantizedKV,
    v_cache: Tensor | QuantizedKV | None,
    *,
    sequences: Sequences,
    rope: Rope | None = None,
    positions: Tensor | None = None,
    first_positions: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Stores new tokens' rotated k and their v in a cache, and returns the rotated q.

    Token i of a sequence's m goes to row i + n - m of its n keys, and that is its position. So the
    lengths already count the new tokens, and `attention` takes the same `sequences` next. A token
    with no such row is not stored. There is no gradient.

    Args:
        q, k, v: [batch, tokens, heads or kv heads, size]. A latent cache needs no v or `v_cache`.
        k_cache, v_cache: Padded, gappy or paged, as `attention` takes them.
        rope: Without it nothing is rotated.
        positions: Replaces the positions: int32 or int64, [tokens] or [batch, tokens].
        first_positions: Or is added to them: [sequences].
        out: Where the result goes. It may be q.
    """
    if not isinstance(sequences, Sequences):
        raise TypeError(
            f"append_to_cache: sequences is a {type(sequences).__name__}, "
            "but needs to be a warploom.Sequences"
        )
    device = q.device
    tables = [moved_table(lower_table(name, getattr(sequences, name)), device) for name in TABLES]
    turning = (
        _lower_positions(positions, q),
        moved_table(first_positions, device),
        *(_NO_ROPE if rope is None else fields_of(rope)),
        False,
    )
    out = torch.empty_like(q) if out is None else out
    if isinstance(k_cache, QuantizedKV) or isinstance(v_cache, QuantizedKV):
        _append_quantized((q, k, v), out, (k_cache, v_cache), tables, turning)
    else:
        operators.append(q, out, k, v, k_cache, v_cache, *tables, *turning)
    return out


def _append_quantized(
    new: tuple[Any, ...], out: Tensor, caches: tuple[Any, Any], tables: list[Any], turning: Any
) -> None:
    """The kernel rotates, PyTorch quantises, and the kernel stores the bits."""
    q, k, v = new
    if not isinstance(caches[0], QuantizedKV) or isinstance(caches[1], Tensor):
        raise ValueError("append_to_cache: k_cache and v_cache need to be quantised alike")
    if (v is None) != (caches[1] is None) or (out.shape, out.dtype) != (q.shape, q.dtype):
        raise ValueError("append_to_cache: v and v_cache go together, and out needs to be like q")

    def rotated(x: Tensor) -> Tensor:
        result, no_heads = torch.empty_like(x), x.new_empty(*caches[0].shape[:2], 0, x.shape[-1])
        operators.append(x, result, x[..., :0, :], None, no_heads, None, *tables, *turning)
        return result

    def store(k: Tensor, k_cache: Tensor, v: Any = None, v_cache: Any = None) -> None:
        bits: list[Any] = [
            x if x is None else x.flatten(3).view(torch.float16) for x in (k, v, k_cache, v_cache)
        ]
        no_heads = bits[0][:, :, :0]
        operators.append(no_heads, no_heads.clone(), *bits, *tables, None, None, *_NO_ROPE, False)

    q = rotated(q)
    pairs = []
    for name, x, cache in zip("kv", (rotated(k), v), caches, strict=True):
        if x is not None and x.shape[2:] != cache.shape[2:]:
            raise ValueError(
                f"append_to_cache: {name} has shape {list(x.shape)}, but needs the heads and size "
                f"of its cache, {list(cache.shape[2:])}"
            )
        if x is not None:
            pairs += [QuantizedKV.quantize(x, cache.kind, cache.group_size), cache]
    store(*(side.scales for side in pairs))  # First, since it refuses scales that rows share.
    store(*(side.codes for side in pairs))
    out.copy_(q)
