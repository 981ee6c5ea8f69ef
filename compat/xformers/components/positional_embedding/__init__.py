"""xFormers' position embeddings."""

# ruff: noqa: F401 - this module gathers names

from typing import Any

from xformers.components.positional_embedding import param
from xformers.components.positional_embedding.base import (
    POSITIONS,
    PositionEmbedding,
    PositionEmbeddingConfig,
)
from xformers.components.positional_embedding.rotary import RotaryEmbedding
from xformers.components.positional_embedding.sine import SinePositionalEmbedding
from xformers.components.positional_embedding.vocab import VocabEmbedding

POSITION_EMBEDDING_REGISTRY = POSITIONS.items
POSITION_EMBEDDING_CLASS_NAMES = POSITIONS.class_names
register_positional_embedding = POSITIONS.register


def build_positional_embedding(config: Any) -> Any:
    return POSITIONS.build(config, "position_encoding")
