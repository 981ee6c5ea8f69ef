"""A linear layer with its activation."""

import enum

import warploom as wl
from xformers.triton._activation import native_activation


class FusedLinear(wl.nn.Linear):
    """`activation(x @ weight.T + bias)`, with the parameters of `nn.Linear`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = False,
        activation: str | enum.Enum | None = None,
        **_: object,
    ) -> None:
        super().__init__(in_features, out_features, bias, activation=native_activation(activation))
