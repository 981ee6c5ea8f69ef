"""What code finds that reads a quantised layer's `weight`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

_DESCRIPTIONS = frozenset(
    [getattr(Tensor, name).__get__ for name in ("dtype", "device", "shape", "ndim", "is_cuda")]
    + [Tensor.size, Tensor.numel]
)
_DATA = Tensor.data.__get__  # type: ignore[attr-defined]


class LazyWeight(Tensor):
    """Dequantises for each use of its values. T5, for one, asks only for its dtype at each step."""

    _values: Callable[[], Tensor]

    @staticmethod
    def __new__(
        cls: Any, values: Callable[[], Tensor], shape: tuple[int, int], **options: Any
    ) -> "LazyWeight":
        weight: LazyWeight = Tensor._make_wrapper_subclass(cls, shape, **options)
        weight._values = values
        return weight

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in _DESCRIPTIONS:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        if func == _DATA:  # So that a write to it is refused too, and not lost.
            return args[0]
        return _call_with_values(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return _call_with_values(func, args, kwargs or {})


def _call_with_values(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    name = getattr(func, "__name__", "")
    writes = name in ("__set__", "__setitem__") or (name.endswith("_") and name[-2:] != "__")
    first = args[0] if args else kwargs.get("tensor")
    if isinstance(first if writes else kwargs.get("out"), LazyWeight):
        raise RuntimeError(
            f"QuantizedLinear: its weight cannot be changed, as {name} would: "
            "quantise a new one with QuantizedLinear.from_weight"
        )
    args, kwargs = pytree.tree_map_only(LazyWeight, lambda x: x._values(), (args, kwargs))
    return func(*args, **kwargs)
