"""The names of xFormers' FlashAttention-3 ops."""

import warploom as wl
from xformers.ops.fmha import _torch_ops
from xformers.ops.fmha.common import AttentionBwOpBase, AttentionFwOpBase


class FwOp(AttentionFwOpBase):
    NAME = "fa3F"
    OPERATOR = _torch_ops.FLASH3_FORWARD
    VERSION = wl.__version__


class BwOp(AttentionBwOpBase):
    NAME = "fa3B"
    OPERATOR = _torch_ops.FLASH3_BACKWARD
    VERSION = wl.__version__


class FwOp_KVSplit(FwOp):
    NAME = "fa3F_splitKV"
