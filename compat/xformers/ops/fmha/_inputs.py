"""The arguments of an attention call, and xFormers' rules for them."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from xformers.ops.fmha._dense_bias import (
    AttentionBias,
    LowerTriangularMask,
    LowerTriangularMaskWithTensorBias,
)
from xformers.ops.fmha._packed_bias import VarlenBias


def _is_bias_type_supported_in_BMK(attn_bias_type: Any) -> bool:
    """Whether 3-D inputs take this kind of bias."""
    return attn_bias_type in (None, type(None), LowerTriangularMask) or issubclass(
        attn_bias_type, Tensor
    )


@dataclasses.dataclass
class Inputs:
    """query, key and value are [B, M, K], [B, M, H, K] or [B, M, G, H, K]."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_bias: Tensor | AttentionBias | None = None
    p: float = 0.0
    scale: float | None = None
    output_dtype: torch.dtype | None = None
    is_partial: bool = False

    @property
    def device(self) -> torch.device:
        return self.query.device

    @property
    def scale_float(self) -> float:
        return float(self.query.shape[-1] ** -0.5) if self.scale is None else self.scale

    def validate_inputs(self) -> None:
        """Raises ValueError. What warploom refuses too, such as mixed devices, is left to it."""
        q, k, v = self.query.shape, self.key.shape, self.value.shape
        rank = len(q)
        if not (3 <= rank <= 5 and len(k) == rank and len(v) == rank):
            raise self._bad_shapes("all need to be [B, M, K], [B, M, H, K] or [B, M, G, H, K]")
        if not (q[0] == k[0] == v[0] and k[1] == v[1]):
            raise self._bad_shapes("they need one batch size, and key and value one length")
        if rank > 3 and not (q[2] == k[2] == v[2] and q[-2] == k[-2] == v[-2]):
            raise self._bad_shapes("they need the same heads: expand shared ones with stride 0")
        if not 0 <= self.p <= 1:
            raise ValueError(
                f"memory_efficient_attention: p is {self.p}, but needs to be in [0, 1]"
            )
        if self.attn_bias is not None:
            self._validate_bias(self.attn_bias)

    def _fp8_scales(self) -> tuple[Tensor, ...]:
        """For key and value, each [B, M, (G,) H, 1]. Without them an int32 cache holds int4."""
        return ()

    def _tensor_bias(self) -> Tensor | None:
        bias = self.attn_bias
        if isinstance(bias, LowerTriangularMaskWithTensorBias):
            return bias._bias
        return bias if isinstance(bias, Tensor) else None

    def _validate_bias(self, bias: Tensor | AttentionBias) -> None:
        q, keys = self.query.shape, self.key.shape[1]
        if len(q) == 3 and not _is_bias_type_supported_in_BMK(type(bias)):
            raise self._bad_shapes(f"a {type(bias).__name__} needs [B, M, H, K]")
        if isinstance(bias, VarlenBias):
            self._validate_sequences(bias)
        elif (tensor := self._tensor_bias()) is not None:
            needed = (q[0], *q[2:-1], q[1], keys)
            if tensor.shape != needed and not (
                len(q) == 5 and tensor.shape == (q[0], q[2] * q[3], q[1], keys)
            ):
                raise ValueError(
                    f"memory_efficient_attention: attn_bias has shape {list(tensor.shape)}, but "
                    f"needs {list(needed)}; expand() makes it so without a copy"
                )

    def _validate_sequences(self, bias: VarlenBias) -> None:
        if self.query.shape[0] != 1:
            raise self._bad_shapes(f"a {type(bias).__name__} needs batch size 1")
        if torch.compiler.is_compiling():
            return  # Reading the host's lists would compile the graph again for each new bias.
        queries, keys = bias.q_seqinfo._last_row(), bias._keys_needed()
        if queries > self.query.shape[1] or keys > self.key.shape[1]:
            raise self._bad_shapes(f"attn_bias covers {queries} queries and {keys} keys")

    def _bad_shapes(self, rule: str) -> ValueError:
        query, key, value = (list(x.shape) for x in (self.query, self.key, self.value))
        return ValueError(
            f"memory_efficient_attention: query is {query}, key {key} and value {value}, but {rule}"
        )


@dataclasses.dataclass
class Context:
    """What a forward op keeps for the backward one."""

    lse: Tensor
    out: Tensor
    op_bw: Any = None
    rng_state: Tensor | None = None
    _lse_residual: Tensor | None = None


@dataclasses.dataclass
class Gradients:
    dq: Tensor
    dk: Tensor
    dv: Tensor
    db: Tensor | None = None
