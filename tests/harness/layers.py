"""The row-wise layers in plain maths, and the error rule applied to a layer and its gradients."""

import dataclasses
import math
from collections.abc import Callable
from functools import partial

import torch
from torch.nn import functional

import warploom as wl
from harness.compare import violation
from harness.devices import Watchdog
from harness.poison import poisoned_memory

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16

ACTIVATIONS = {
    None: lambda x: x,
    "relu": functional.relu,
    "leaky_relu": lambda x: functional.leaky_relu(x, 0.01),
    "squared_relu": lambda x: x.relu() ** 2,
    "star_relu": lambda x: 0.8944 * x.relu() ** 2 - 0.4472,
    "gelu": lambda x: x * (1 + torch.erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "smelu": lambda x: torch.where(x <= -2, 0, torch.where(x >= 2, x, (x + 2) ** 2 / 8)),
    "silu": lambda x: x * x.sigmoid(),
}


@dataclasses.dataclass
class Layer:
    """Two functions of the same tensors. Any of those may be None."""

    ours: Callable
    plain: Callable
    inputs: list


def randn(*shape, dtype=F32):
    return torch.randn(shape).to(dtype)


def norm(shape, dtype, centred=False, residual=None, vectors=True):
    """`residual` and `vectors` may each give a dtype of their own."""
    vector = lambda wanted: (  # noqa: E731
        randn(shape[-1], dtype=dtype if vectors is True else vectors) if wanted else None
    )

    def ours(x, other, weight, bias):
        if centred:
            return wl.layer_norm(x, weight, bias, eps=1e-5, residual=other)
        return wl.rms_norm(x, weight, eps=1e-5, residual=other)

    def plain(x, other, weight, bias):
        total = x if other is None else x + other
        out = total - total.mean(-1, keepdim=True) if centred else total
        out = out / ((out * out).mean(-1, keepdim=True) + 1e-5).sqrt()
        out = out if weight is None else out * weight
        out = (out if bias is None else out + bias).to(x.dtype)
        return out if other is None else (out, total)

    other = residual and randn(*shape, dtype=dtype if residual is True else residual)
    x = randn(*shape, dtype=dtype) + 0.5
    return Layer(ours, plain, [x, other, vector(vectors), vector(vectors and centred)])


def softmax(shape, dtype, log=False, causal=False, mask=None, mask_dtype=None):
    """`mask` is its shape. One that is boolean hides a third of the columns, but not the first."""

    def plain(x, mask):
        if mask is not None:
            x = x.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else x + mask
        if causal:
            rows, columns = (torch.arange(size, device=x.device) for size in x.shape[-2:])
            x = x.masked_fill(columns > rows[:, None], -math.inf)
        return x.log_softmax(-1) if log else x.softmax(-1)

    if mask is not None and mask_dtype == torch.bool:
        mask = torch.rand(mask) < 2 / 3
        mask[..., :1] = True
    elif mask is not None:
        mask = randn(*mask, dtype=mask_dtype or dtype)
    function = wl.log_softmax if log else wl.softmax
    return Layer(
        lambda x, mask: function(x, mask=mask, causal=causal),
        lambda x, mask: plain(x, mask).to(x.dtype),
        [3 * randn(*shape, dtype=dtype), mask],
    )


def bias_activation(shape, dtype, activation=None, bias=True):
    return Layer(
        lambda x, b: wl.bias_activation(x, b, activation=activation),
        lambda x, b: ACTIVATIONS[activation](x if b is None else x + b),
        [2 * randn(*shape, dtype=dtype), randn(shape[-1], dtype=dtype) if bias else None],
    )


def gate(shape, dtype, activation="silu"):
    return Layer(
        lambda x, y: wl.gate(x, y, activation=activation),
        lambda x, y: ACTIVATIONS[activation](x) * y,
        [2 * randn(*shape, dtype=dtype), randn(*shape, dtype=dtype)],
    )


def targets(shape, classes):
    """Every third, from the second on, is ignored."""
    target = torch.randint(classes, shape)
    target.view(-1)[1::3] = -100
    return target


def plain_loss(logits, target, reduction="mean", **options):
    """Sums of losses are at least float32, as float16 ones overflow."""
    rows = logits.reshape(-1, logits.shape[-1])
    losses = functional.cross_entropy(rows, target.flatten(), reduction="none", **options)
    losses = losses.to(torch.promote_types(losses.dtype, F32)).view(target.shape)
    if reduction == "none":
        return losses
    return losses.sum() / ((target != -100).sum() if reduction == "mean" else 1)


def cross_entropy(shape, dtype, **options):
    return Layer(
        lambda x, target: wl.cross_entropy(x, target, **options),
        lambda x, target: plain_loss(x, target, **options),
        [3 * randn(*shape, dtype=dtype), targets(shape[:-1], shape[-1])],
    )


def linear_cross_entropy(shape, dtype, classes=40, bias=False, chunk_size=None, **options):
    weight = (randn(classes, shape[-1]) / math.sqrt(shape[-1])).to(dtype)
    return Layer(
        lambda x, w, b, target: wl.linear_cross_entropy(
            x, w, target, bias=b, chunk_size=chunk_size, **options
        ),
        lambda x, w, b, target: plain_loss(functional.linear(x, w, b), target, **options),
        [
            randn(*shape, dtype=dtype),
            weight,
            randn(classes, dtype=dtype) if bias else None,
            targets(shape[:-1], classes),
        ],
    )


def index_add(shape, dtype, scaling=True, alpha=-0.75):
    """`shape` is the source's. Its entries repeat."""
    rows = shape[0] + 2

    def plain(x, index, source, scaling):
        return x.index_add(0, index, source if scaling is None else source * scaling, alpha=alpha)

    return Layer(
        lambda x, *rest: wl.scaled_index_add(x.clone(), *rest, alpha=alpha),
        plain,
        [
            randn(rows, *shape[1:], dtype=dtype),
            torch.randint(rows, shape[:1]),
            randn(*shape, dtype=dtype),
            randn(shape[-1], dtype=dtype) if scaling else None,
        ],
    )


def index_select(shape, dtype):
    """Two sources. Entries repeat, and count from both ends."""
    count, width = math.prod(shape[:-1]), shape[-1]
    return Layer(
        lambda a, b, i, j: wl.index_select_cat([a, b], [i, j]),
        lambda a, b, i, j: torch.cat([a[i].flatten(), b[j].flatten()]),
        [
            randn(count + 1, width, dtype=dtype),
            randn(3, width, dtype=dtype),
            torch.randint(-count - 1, count + 1, (count,)),
            torch.tensor([2, 0]),
        ],
    )


# Each takes a shape and a dtype.
MAKERS = {
    "rms": norm,
    "rms_bare": partial(norm, vectors=False, residual=True),
    "layer_norm": partial(norm, centred=True, residual=True),
    "softmax": softmax,
    "softmax_masked": lambda shape, dtype: softmax(shape, dtype, False, True, shape[-2:]),
    "log_softmax": lambda shape, dtype: softmax(shape, dtype, True, True, shape, torch.bool),
    "bias": bias_activation,
    "bias_silu": partial(bias_activation, activation="silu"),
    "gate": gate,
    "cross_entropy": partial(cross_entropy, reduction="none", label_smoothing=0.2),
    "linear_cross_entropy": partial(linear_cross_entropy, chunk_size=4),
    "index_add": index_add,
    "index_select": index_select,
}


def outputs_of(function, inputs):
    outputs = function(*inputs)
    return list(outputs) if isinstance(outputs, tuple) else [outputs]


def differentiate(function, inputs, grads):
    """The outputs, and then the gradient of each floating input."""
    inputs = [x if x is None else x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    outputs = outputs_of(function, inputs)
    leaves = [x for x in inputs if x is not None and x.requires_grad]
    grads = [grad.to(out.dtype) for grad, out in zip(grads, outputs, strict=True)]
    gradients = torch.autograd.grad(outputs, leaves, grads)
    return [x.detach() for x in (*outputs, *gradients)]


def converted(inputs, dtype):
    return [x.to(dtype) if x is not None and x.is_floating_point() else x for x in inputs]


def placed(layer, device):
    return [x if x is None else x.to(device) for x in layer.inputs]


def check(backend, layer, arrange=lambda x: x):
    """`arrange` gives each input and each output's gradient its strides, on the device."""
    grads = [torch.randn_like(x) for x in outputs_of(layer.plain, layer.inputs)]
    truths = differentiate(layer.plain, converted(layer.inputs, torch.float64), grads)
    plains = differentiate(layer.plain, layer.inputs, grads)

    inputs = [x if x is None else arrange(x) for x in placed(layer, backend.device)]
    given = [arrange(grad.to(backend.device, copy=True)) for grad in grads]
    with poisoned_memory() as guards:
        results = backend.run(differentiate, layer.ours, inputs, given)
    Watchdog.wait(backend.device)

    faults = list(guards.breaches())
    for number, (ours, truth, plain) in enumerate(zip(results, truths, plains, strict=True)):
        name = f"output {number}" if number < len(grads) else f"gradient {number - len(grads)}"
        faults.append(violation(name, ours, truth, plain, ours.dtype))
        faults.append(ours.dtype != plain.dtype and f"{name} is {ours.dtype}, not {plain.dtype}")
    for before, after in zip([*layer.inputs, *grads], [*inputs, *given], strict=True):
        if before is not None and not before.allclose(after.cpu(), 0, 0, equal_nan=True):
            faults.append("an input or an output's gradient was changed")
    assert not any(faults), "\n".join(filter(None, faults))
