"""The names of xFormers' Composable Kernel ops."""

from xformers.ops.fmha.common import AttentionBwOpBase, AttentionFwOpBase


class FwOp(AttentionFwOpBase):
    NAME = "ckF"


class BwOp(AttentionBwOpBase):
    NAME = "ckB"
