"""The names of xFormers' ops for small heads."""

from xformers.ops.fmha.common import AttentionBwOpBase, AttentionFwOpBase


class FwOp(AttentionFwOpBase):
    NAME = "smallkF"


class BwOp(AttentionBwOpBase):
    NAME = "smallkB"
