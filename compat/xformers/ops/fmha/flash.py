"""The names of xFormers' FlashAttention-2 ops."""

import warploom as wl
from xformers.ops.fmha import _torch_ops
from xformers.ops.fmha.common import AttentionBwOpBase, AttentionFwOpBase


class FwOp(AttentionFwOpBase):
    NAME = "fa2F"
    OPERATOR = _torch_ops.FLASH_FORWARD
    VERSION = wl.__version__


class BwOp(AttentionBwOpBase):
    NAME = "fa2B"
    OPERATOR = _torch_ops.FLASH_BACKWARD
    VERSION = wl.__version__
