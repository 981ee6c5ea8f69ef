"""The names of xFormers' CUTLASS ops."""

from xformers.ops.fmha.common import AttentionBwOpBase, AttentionFwOpBase


class FwOp(AttentionFwOpBase):
    NAME = "cutlassF"


class BwOp(AttentionBwOpBase):
    NAME = "cutlassB"
