"""Checks of arguments' types. The binding and the dispatcher check too, but name no argument."""

import numbers

import torch
from torch import Tensor

_INTEGERS = (int, torch.SymInt, numbers.Integral)
_NUMBERS = (float, int, torch.SymFloat, torch.SymInt, numbers.Real)


def wrong_type(op: str, name: str, value: object, needed: str) -> TypeError:
    kind = type(value).__name__
    article = "an" if kind[0] in "aeioAEIO" else "a"
    return TypeError(f"{op}: {name} is {article} {kind}, but needs to be {needed}")


def require_tensor(op: str, name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise wrong_type(op, name, value, "a tensor")


def require_integer(op: str, name: str, value: object) -> None:
    # A compiler shows NumPy's scalars as arrays.
    if not (torch.compiler.is_compiling() or isinstance(value, _INTEGERS)):
        raise wrong_type(op, name, value, "an integer")


def require_number(op: str, name: str, value: object) -> None:
    if not (torch.compiler.is_compiling() or isinstance(value, _NUMBERS)):
        raise wrong_type(op, name, value, "a number")
