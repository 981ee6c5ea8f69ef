"""The names of activations, as `xformers.triton` means them."""

import enum


def native_activation(activation: str | enum.Enum | None) -> str | None:
    """Takes a name or a member of xFormers' `Activation`. Here "gelu" is the tanh form."""
    name: str | None = activation.value if isinstance(activation, enum.Enum) else activation
    return "gelu_tanh" if name == "gelu" else name
