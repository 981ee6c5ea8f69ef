"""The interface of feed-forward layers."""

from dataclasses import dataclass
from typing import Any

from xformers.components._registry import Configurable, Registry
from xformers.components.activations import Activation


@dataclass
class FeedforwardConfig:
    name: str
    dim_model: int
    dropout: float
    activation: Activation


class Feedforward(Configurable):
    requires_cuda = False
    requires_squared_context = False

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()


FEEDFORWARDS = Registry(Feedforward, FeedforwardConfig)
