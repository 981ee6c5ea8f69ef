"""The names of xFormers' Triton split-K ops."""

import dataclasses

import torch
from torch import Tensor

from xformers.ops.fmha._inputs import Inputs
from xformers.ops.fmha._split_k import SPLITS, OpsBySplits, SplitKOp


class FwOp(SplitKOp):
    NAME = "triton_splitKF"


FwOp_Map = OpsBySplits(FwOp)
FwOp_S1, FwOp_S2, FwOp_S4, FwOp_S8, FwOp_S16, FwOp_S32, FwOp_S64, FwOp_S128 = (
    FwOp_Map[splits] for splits in SPLITS
)


@dataclasses.dataclass
class InputsFp8(Inputs):
    """Key and value hold four fp8 codes in an int32, and each row has one of (scale, shift)."""

    k_fp8_scale_shift: Tensor | None = None
    v_fp8_scale_shift: Tensor | None = None

    def _fp8_scales(self) -> tuple[Tensor, Tensor]:
        return self._per_row("k", self.k_fp8_scale_shift), self._per_row(
            "v", self.v_fp8_scale_shift
        )

    def _per_row(self, side: str, words: Tensor | None) -> Tensor:
        rows = self.key.shape[:-1]
        if words is None or words.dtype != torch.int32 or words.numel() != rows.numel():
            got = None if words is None else f"{words.dtype} {list(words.shape)}"
            raise ValueError(
                f"memory_efficient_attention: {side}_fp8_scale_shift is {got}, "
                f"but needs to be int32 {list(rows)}"
            )
        return words.reshape(*rows, 1)
