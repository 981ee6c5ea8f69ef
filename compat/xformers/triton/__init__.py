"""The layers that xFormers 0.0.26 wrote in Triton, run by warploom."""

# ruff: noqa: F401 - this module gathers names

from xformers.triton.dropout import FusedDropoutBias, dropout
from xformers.triton.fused_linear_layer import FusedLinear
from xformers.triton.layer_norm import FusedLayerNorm, layer_norm
from xformers.triton.softmax import log_softmax, softmax
