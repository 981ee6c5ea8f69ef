"""The name of xFormers' decoding op."""

from xformers.ops.fmha.common import AttentionFwOpBase


class FwOp(AttentionFwOpBase):
    NAME = "decoderF"
