"""The components of xFormers 0.0.26, over the layers of `warploom.models`."""

# ruff: noqa: F401 - this module gathers names

from xformers.components import attention, feedforward, positional_embedding, reversible
from xformers.components.activations import Activation, build_activation
from xformers.components.attention import Attention, build_attention
from xformers.components.input_projection import InputProjection, InputProjectionConfig
from xformers.components.multi_head_dispatch import (
    MultiHeadDispatch,
    MultiHeadDispatchConfig,
    build_multi_head_attention,
)
from xformers.components.patch_embedding import PatchEmbeddingConfig, build_patch_embedding
from xformers.components.residual import (
    NormalizationType,
    PostNorm,
    PreNorm,
    RequiresWrappedInputs,
    Residual,
    ResidualNormStyle,
)
from xformers.components.simplicial_embedding import SimplicialEmbedding
