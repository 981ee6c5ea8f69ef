"""The error rule: at most twice the error of plain PyTorch, plus one last place and 1e-5."""

import math

import torch

EPSILON = 1e-5
RUNS_SHOWN = 4


def last_place(magnitude, dtype):
    return torch.finfo(dtype).eps * magnitude.log2().floor().exp2()


def runs_of(flags):
    """The indices where `flags` is true, as in "0-63,128,192-255"."""
    if flags.all():
        return "all"
    edges = torch.nn.functional.pad(flags.int(), (1, 1)).diff().nonzero().view(-1, 2).tolist()
    runs = [f"{begin}" if end == begin + 1 else f"{begin}-{end - 1}" for begin, end in edges]
    if len(runs) > RUNS_SHOWN:
        runs[RUNS_SHOWN - 1 : -1] = [f"..{len(runs)} runs.."]
    return ",".join(runs)


def whereabouts(wrong):
    """Along each axis, the indices that hold a wrong element."""
    lines = (wrong.movedim(axis, 0).reshape(size, -1) for axis, size in enumerate(wrong.shape))
    return "[" + " | ".join(runs_of(line.any(1)) for line in lines) + "]"


def violation(name, ours, truth, plain, dtype, by_element=False):
    """How `ours` breaks the rule, in one line, or None.

    The last place is that of the largest true value in `dtype`, or with `by_element` of each.
    """
    if ours.shape != truth.shape:
        return f"{name}: shape {list(ours.shape)}, not {list(truth.shape)}"
    if truth.numel() == 0:
        return None
    ours = ours.detach().to(truth.device).double()
    finite = truth.isfinite()
    magnitude = truth.abs().where(finite, 0)
    plain_error = (plain.double() - truth).abs().where(finite & plain.isfinite(), 0).max()
    place = last_place(magnitude if by_element else magnitude.max(), dtype)
    allowed = (2 * plain_error + place + EPSILON).expand_as(truth)
    error = (ours - truth).abs()
    wrong = ~((error <= allowed) | (ours == truth) | (ours.isnan() & truth.isnan()))
    if not wrong.any():
        return None

    # A finite error says more than a NaN, whose count is given anyway.
    excess = (error / allowed).nan_to_num(0.5, posinf=0.5).where(wrong, 0).cpu()
    worst = tuple(int(i) for i in torch.unravel_index(excess.argmax(), excess.shape))
    kinds = {"NaN": ours.isnan(), "inf": ours.abs() == math.inf, "zero": ours == 0}
    counts = "".join(f", {n} {kind}" for kind, x in kinds.items() if (n := int(x[wrong].sum())))
    return (
        f"{name}: {int(wrong.sum())} of {'x'.join(map(str, truth.shape))} wrong{counts} "
        f"in {whereabouts(wrong.cpu())}; worst {list(worst)} is {ours[worst]:.5g}, "
        f"not {truth[worst]:.5g}: off {error[worst]:.1e} > {allowed[worst]:.1e}"
    )


def assert_within_rule(name, ours, truth, plain):
    """`truth` is the float64 result, and `plain` that of plain PyTorch in the dtype of `ours`."""
    found = violation(name, ours, truth.detach(), plain.detach(), ours.dtype)
    assert found is None, found
