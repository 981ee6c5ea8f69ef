"""Transformers and their layers, built from configs."""

from typing import Any

from torch import nn

# Importing these fills the registries.
from warploom.models import (  # noqa: F401
    _compositional,
    _embeddings,
    _exact,
    _experts,
    _favor,
    _feedforward,
    _low_rank,
    _mixers,
)
from warploom.models._block import Block
from warploom.models._config import ConfigError
from warploom.models._files import load_config
from warploom.models._init import initialize
from warploom.models._mechanism import Mechanism
from warploom.models._multi_head import MultiHeadAttention, attention_layer
from warploom.models._registry import ATTENTIONS, FEEDFORWARDS, POSITIONS
from warploom.models._schema import register_hydra_schemas
from warploom.models._transformer import Transformer

__all__ = [
    "Block",
    "ConfigError",
    "Mechanism",
    "MultiHeadAttention",
    "Transformer",
    "build_attention",
    "build_feedforward",
    "build_position",
    "initialize",
    "load_config",
    "register_attention",
    "register_feedforward",
    "register_hydra_schemas",
    "register_position",
]

register_attention = ATTENTIONS.register
register_feedforward = FEEDFORWARDS.register
register_position = POSITIONS.register


def build_attention(
    config: Any, *, width: int | None = None, length: int | None = None
) -> nn.Module:
    """A layer called as `(x, context=None, *, bias=None)`, on [batch, tokens, width].

    `width` and `length` serve where the layer takes them and the config has none.
    """
    return attention_layer(config, "attention", width=width, length=length)


def build_feedforward(
    config: Any, *, width: int | None = None, length: int | None = None
) -> nn.Module:
    """A layer from [batch, tokens, width] to the same."""
    return FEEDFORWARDS.build(config, "feedforward", width=width, length=length)


def build_position(
    config: Any, *, width: int | None = None, length: int | None = None
) -> nn.Module:
    """A layer that adds positions to vectors, or to the embeddings of token numbers."""
    return POSITIONS.build(config, "position", width=width, length=length)
