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


def try_native(function: Callable[..., Any], *arguments: Any) -> tuple[Any, str | None]:
    """Calls C++. Returns its result and None, or None and why the fallback must serve instead.

    The first argument is the tensor that decides the device.
    """
    tensor: Tensor = arguments[0]
    settings, fallback = _backends.forced
    if fallback:
        return None, FORCED
    if tensor.dtype is torch.float64:
        return None, "there is no float64 kernel"
    if not (tensor.is_cpu or (tensor.is_cuda and not _IS_ROCM)):
        return None, f"there is no kernel for {'ROCm' if tensor.is_cuda else tensor.device.type}"
    try:
        return function(*arguments, *_native.context(tensor)), None
    except _native.UnsupportedError as error:
        if settings.gpu_backend if tensor.is_cuda else settings.instruction_set:
            raise
        return None, str(error)
    except MemoryError as error:
        # The FFI renames the allocator's error, which callers catch to retry with less.
        raise torch.OutOfMemoryError(str(error)) from None


def warn_once(op: str, reason: str) -> None:
    if reason != FORCED and (op, reason) not in _reported:
        _reported.add((op, reason))
        warnings.warn(f"warploom: {op} runs in plain PyTorch, slowly: {reason}", stacklevel=2)
