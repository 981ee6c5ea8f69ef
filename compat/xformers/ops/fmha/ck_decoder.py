"""The name of xFormers' Composable Kernel decoding op."""

from xformers.ops.fmha.common import AttentionFwOpBase


class FwOp(AttentionFwOpBase):
    NAME = "ck_decoderF"
