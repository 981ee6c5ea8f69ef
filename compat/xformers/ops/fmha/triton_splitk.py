"""The names of xFormers' Triton split-K ops."""

import dataclasses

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
    """Describes a quantised cache, which attention refuses."""

    k_fp8_scale_shift: Tensor | None = None
    v_fp8_scale_shift: Tensor | None = None
