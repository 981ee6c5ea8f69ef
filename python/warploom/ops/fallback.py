"""The rule by which a call that no kernel of ours serves runs in plain PyTorch."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from warploom import _backends, _native

FORCED = "it was asked for"
_IS_ROCM = torch.version.hip is not None
_reported: set[tuple[str, str]] = set()


def why_not_native(tensor: Tensor) -> str | None:
    """What rules our kernels out, as far as the tensor and the settings tell."""
    if _backends.forced.fallback:
        return FORCED
    if tensor.dtype is torch.float64:
        return "there is no float64 kernel"
    if not (tensor.is_cpu or (tensor.is_cuda and not _IS_ROCM)):
        return f"there is no kernel for {'ROCm' if tensor.is_cuda else tensor.device.type}"
    return None


def call_native(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls C++. The first argument is the tensor that decides the device."""
    try:
        return function(*arguments, *_native.context(arguments[0]))
    except MemoryError as error:
        # The FFI renames the allocator's error, which callers catch to retry with less.
        raise torch.OutOfMemoryError(str(error)) from None


def try_native(function: Callable[..., Any], *arguments: Any) -> tuple[Any, str | None]:
    """The result of `call_native` and None, or None and why the fallback must serve instead."""
    tensor: Tensor = arguments[0]
    if reason := why_not_native(tensor):
        return None, reason
    try:
        return call_native(function, *arguments), None
    except _native.UnsupportedError as error:
        settings = _backends.forced.settings
        if settings.gpu_backend if tensor.is_cuda else settings.instruction_set:
            raise
        return None, str(error)


def warn_once(op: str, reason: str) -> None:
    if reason != FORCED and (op, reason) not in _reported:
        _reported.add((op, reason))
        warnings.warn(f"warploom: {op} runs in plain PyTorch, slowly: {reason}", stacklevel=2)
