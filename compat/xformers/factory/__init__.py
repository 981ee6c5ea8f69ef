"""The model factory of xFormers 0.0.26."""

# ruff: noqa: F401 - this module gathers names

from xformers.factory.block_configs import xFormerDecoderConfig, xFormerEncoderConfig
from xformers.factory.block_factory import xFormerDecoderBlock, xFormerEncoderBlock
from xformers.factory.model_factory import xFormer, xFormerConfig
from xformers.factory.weight_init import xFormerWeightInit
