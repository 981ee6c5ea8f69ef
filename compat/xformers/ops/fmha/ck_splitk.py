"""The names of xFormers' Composable Kernel split-K ops."""

from xformers.ops.fmha._split_k import SPLITS, OpsBySplits, SplitKOp


class FwOp(SplitKOp):
    NAME = "ck_splitKF"


FwOp_Map = OpsBySplits(FwOp)
FwOp_S1, FwOp_S2, FwOp_S4, FwOp_S8, FwOp_S16, FwOp_S32, FwOp_S64, FwOp_S128 = (
    FwOp_Map[splits] for splits in SPLITS
)
