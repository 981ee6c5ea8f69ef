"""The 2:4 tensor, and the ops of PyTorch that it answers."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warploom.ops import sparse24 as ops

_FORMAT = 1  # Of the packed parts, in a pickle.
aten = torch.ops.aten


class Parts(NamedTuple):
    """Of the matrix as it was pruned. Its transposed views have the same ones."""

    mask: Tensor
    values: Tensor
    positions: Tensor
    values_t: Tensor
    positions_t: Tensor


_ATTRIBUTES = [f"_part_{name}" for name in Parts._fields]


class Sparse24Tensor(Tensor):
    """A matrix with at most two of each four neighbours, packed. `sparsify24` makes one."""

    _flipped: bool

    @staticmethod
    def __new__(
        cls: Any, shape: Sequence[int], parts: Parts, flipped: bool = False
    ) -> "Sparse24Tensor":
        # Autograd lays a gradient out by these strides.
        strides = (1, shape[0]) if flipped else (shape[1], 1)
        like = {"dtype": parts.values.dtype, "device": parts.values.device}
        self: Sparse24Tensor = Tensor._make_wrapper_subclass(cls, shape, strides, **like)  # type: ignore[arg-type]
        self.__dict__.update(zip(_ATTRIBUTES, parts, strict=True), _flipped=flipped)
        return self

    def to_dense(self) -> Tensor:  # type: ignore[override]
        """With zeros where it was pruned."""
        dense: Tensor = _ToDense.apply(self)
        return dense

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Sparse24Tensor(shape={list(self.shape)}, dtype={self.dtype}, device={self.device})"

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "format": _FORMAT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (found := state.pop("format", None)) != _FORMAT:
            raise ValueError(f"Sparse24Tensor: the stored format is {found}, but needs {_FORMAT}")
        self.__dict__.update(state)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)

    def __tensor_flatten__(self) -> tuple[list[str], bool]:
        return _ATTRIBUTES, self._flipped

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], flipped: bool, shape: Sequence[int], strides: Sequence[int]
    ) -> Tensor:
        return Sparse24Tensor(shape, Parts(*(inner[name] for name in _ATTRIBUTES)), flipped)

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        handler = _HANDLERS.get(op, _decompose)
        result = handler(op, *args, **kwargs or {})
        if result is NotImplemented:
            raise NotImplementedError(
                f"Sparse24Tensor does not support {op}: call to_dense() first"
            )
        return result


torch.serialization.add_safe_globals([Sparse24Tensor])


class _ToDense(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Sparse24Tensor) -> Tensor:
        return densified(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def parts_of(x: Sparse24Tensor) -> Parts:
    return Parts(*(getattr(x, name) for name in _ATTRIBUTES))


def _with(x: Sparse24Tensor, **parts: Tensor) -> Sparse24Tensor:
    return Sparse24Tensor(x.shape, parts_of(x)._replace(**parts), x._flipped)


def _transposed(x: Sparse24Tensor) -> Sparse24Tensor:
    return Sparse24Tensor(x.shape[::-1], parts_of(x), not x._flipped)


class Mask(NamedTuple):
    """Which elements a 2:4 tensor keeps, without their values."""

    bits: Tensor
    flipped: bool
    both_ways: bool  # Whether the transpose is 2:4 too.

    @staticmethod
    def of(x: Sparse24Tensor) -> "Mask":
        parts = parts_of(x)
        return Mask(parts.mask, x._flipped, bool(parts.values_t.shape[0] != 0))

    def pack(self, dense: Tensor) -> Sparse24Tensor:
        sides = ops.PACK(self._oriented(dense).detach(), self.bits, self.both_ways)
        return Sparse24Tensor(dense.shape, Parts(self.bits, *sides), self.flipped)

    def apply(self, dense: Tensor, pruned: float = 0.0, kept: float = 1.0) -> Tensor:
        return self._oriented(ops.APPLY_MASK(self._oriented(dense), self.bits, pruned, kept))

    def is_that_of(self, x: Sparse24Tensor) -> bool:
        """Masks that were made apart, as by a recomputed forward pass, cost a synchronisation."""
        bits, *kind = Mask.of(x)
        if kind != [self.flipped, self.both_ways]:
            return False
        if bits is self.bits or torch._C._is_alias_of(bits, self.bits):  # type: ignore[attr-defined]
            return True
        return type(bits) is Tensor and not bits.is_meta and torch.equal(bits, self.bits)

    def _oriented(self, dense: Tensor) -> Tensor:
        return dense.T if self.flipped else dense


def densified(x: Tensor) -> Tensor:
    if not isinstance(x, Sparse24Tensor):
        return x
    parts = parts_of(x)
    dense: Tensor = ops.UNPACK(parts.values, parts.positions, *x.shape[:: -1 if x._flipped else 1])
    return dense.T if x._flipped else dense


def _decompose(op: Any, *arguments: Any, **options: Any) -> Any:
    """In inference mode, ops such as `linear` arrive whole."""
    return op.decompose(*arguments, **options)


def _same(op: Any, x: Sparse24Tensor, *_: Any, **__: Any) -> Any:
    return _with(x)


def _view(op: Any, x: Sparse24Tensor, shape: Sequence[int], **_: Any) -> Any:
    if len(shape) == 2 and all(new in (-1, old) for new, old in zip(shape, x.shape, strict=True)):
        return _with(x)
    # `matmul` broadcasts a frozen `weight.T` where it cannot fold the other side's batch.
    return op(densified(x), shape) if op is aten.expand.default and x._flipped else NotImplemented


def _axes(op: Any, given: Sequence[int]) -> list[int]:
    if len(given) != 2 or not all(-2 <= axis < 2 for axis in given):
        raise IndexError(f"{op}: got axes {list(given)}, but needs two of a matrix")
    return [axis % 2 for axis in given]


def _transpose(op: Any, x: Sparse24Tensor, first: int = 0, second: int = 1) -> Any:
    return _transposed(x) if sum(_axes(op, (first, second))) == 1 else _with(x)


def _permute(op: Any, x: Sparse24Tensor, order: Sequence[int]) -> Any:
    first, second = _axes(op, order)
    if first == second:
        raise IndexError(f"{op}: got axes {list(order)}, but needs each one once")
    return _transposed(x) if first == 1 else _with(x)


def _copy(op: Any, x: Sparse24Tensor, **options: Any) -> Any:
    """The mask and the positions never change, so copies on one device share them."""
    dtype, device = options.get("dtype") or x.dtype, options.get("device") or x.device
    if dtype not in ops.DTYPES:
        return NotImplemented
    moved = (
        p.to(device, dtype, copy=True) if p.is_floating_point() else p.to(device)
        for p in parts_of(x)
    )
    return Sparse24Tensor(x.shape, Parts(*moved), x._flipped)


def _pointwise(op: Any, *arguments: Any, **options: Any) -> Any:
    """Computes only the kept elements. Dense arguments take the sparse ones' mask."""
    pattern = next(x for x in arguments if isinstance(x, Sparse24Tensor))
    mask = Mask.of(pattern)

    def sides_of(x: Any) -> tuple[Any, Any]:
        if not isinstance(x, Tensor) or x.ndim == 0:
            return x, x
        if not isinstance(x, Sparse24Tensor):
            x = mask.pack(
                (x if x.is_floating_point() else x.to(pattern.dtype)).expand(pattern.shape)
            )
        elif x.shape != pattern.shape or not mask.is_that_of(x):
            raise ValueError(f"{op}: its 2:4 tensors need one mask: make them by sparsify24_like")
        return parts_of(x).values, parts_of(x).values_t

    values, values_t = (
        op(*side, **options) for side in zip(*map(sides_of, arguments), strict=True)
    )
    return _with(pattern, values=values, values_t=values_t)


def _add(op: Any, a: Tensor, b: Any, **options: Any) -> Any:
    if isinstance(a, Sparse24Tensor) and isinstance(b, Sparse24Tensor):
        total = _pointwise(op, a, b, **options)
        return a if op is aten.add_.Tensor else total
    if op is aten.add_.Tensor and isinstance(a, Sparse24Tensor):
        return NotImplemented
    return _on_dense(op, a, b, **options)


def _on_dense(op: Any, *arguments: Any, **options: Any) -> Any:
    return op(*map(densified, arguments), **options)


def _product(op: Any, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """a b + bias. The tensor cores take a sparse left side, so a right one is transposed."""
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[0]:
        raise RuntimeError(f"{op}: cannot multiply shapes {list(a.shape)} and {list(b.shape)}")
    for other in (b, bias):
        if other is not None and (other.dtype != a.dtype or other.device != a.device):
            raise NotImplementedError(
                f"{op}: got {a.dtype} on {a.device} and {other.dtype} on {other.device}, "
                "but needs the same data type and device"
            )
    transpose = not isinstance(a, Sparse24Tensor)
    sparse: Any = _transposed(b) if transpose else a  # type: ignore[arg-type]
    if sparse._flipped and not Mask.of(sparse).both_ways:
        left, right = densified(a), densified(b)
        return left @ right if bias is None else torch.addmm(bias, left, right)
    parts = parts_of(sparse)
    side = parts[3:] if sparse._flipped else parts[1:3]
    dense = a.T if transpose else densified(b)
    product: Tensor = ops.MULTIPLY(*side, sparse.shape[0], dense, bias, transpose)
    return product


def _addmm(
    op: Any, bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1
) -> Any:
    if isinstance(bias, Sparse24Tensor):
        return op(densified(bias), a, b, beta=beta, alpha=alpha)
    if beta == alpha == 1 and bias.shape == b.shape[1:]:
        return _product(op, a, b, bias)
    product = _product(op, a, b).mul_(alpha)
    return product if beta == 0 else product.add_(bias, alpha=beta)


def _each(handler: Callable[..., Any], *overloads: Any) -> dict[Any, Callable[..., Any]]:
    return dict.fromkeys(overloads, handler)


_HANDLERS: dict[Any, Callable[..., Any]] = {
    **_each(_same, aten.detach.default, aten.alias.default),
    **_each(_view, aten.view.default, aten._unsafe_view.default, aten.expand.default),
    **_each(_transpose, aten.t.default, aten.transpose.int),
    **_each(_copy, aten.clone.default, aten._to_copy.default),
    **_each(_pointwise, aten.relu.default, aten.gelu.default, aten.silu.default),
    **_each(_pointwise, aten.mul.Tensor, aten.mul.Scalar, aten.threshold_backward.default),
    **_each(_pointwise, aten.gelu_backward.default, aten.silu_backward.default),
    **_each(_add, aten.add.Tensor, aten.add_.Tensor),
    **_each(_on_dense, aten.sum.default, aten.sum.dim_IntList),
    aten.permute.default: _permute,
    aten.is_same_size.default: lambda op, a, b: a.shape == b.shape,
    aten.mm.default: _product,
    aten.addmm.default: _addmm,
}
