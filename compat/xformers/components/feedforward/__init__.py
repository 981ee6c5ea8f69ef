"""xFormers' feed-forward layers."""

# ruff: noqa: F401 - this module gathers names

from typing import Any

from xformers.components.feedforward import conv_mlp, mixture_of_experts
from xformers.components.feedforward.base import FEEDFORWARDS, Feedforward, FeedforwardConfig
from xformers.components.feedforward.fused_mlp import FusedMLP
from xformers.components.feedforward.mlp import MLP

FEEDFORWARD_REGISTRY, FEEDFORWARD_CLASS_NAMES = FEEDFORWARDS.items, FEEDFORWARDS.class_names
register_feedforward = FEEDFORWARDS.register


def build_feedforward(config: Any) -> Any:
    return FEEDFORWARDS.build(config, "feedforward")
