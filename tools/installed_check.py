"""The main job, for an installed copy: attention in both passes, natively and as xFormers."""

import importlib
import importlib.metadata
import pkgutil
import re
import sysconfig
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

import warploom as wl
import xformers.ops as xops

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


def plain(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[3] ** 0.5
    later = torch.ones_like(scores, dtype=torch.bool).triu(1)
    return torch.einsum("bhqk,bkhd->bqhd", scores.masked_fill(later, -torch.inf).softmax(3), v)


def native(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    out: Tensor = wl.attention(q, k, v, mask=wl.Mask.causal())
    return out


def drop_in(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return xops.memory_efficient_attention(q, k, v, xops.LowerTriangularMask())


def both_passes(attend: Attention, inputs: Tensor) -> Tensor:
    operands = inputs[:3].detach().requires_grad_()
    out = attend(*operands)
    return torch.cat([out[None], *torch.autograd.grad(out, operands, inputs[3])]).double()


def check_attention(device: str) -> None:
    inputs = torch.randn(4, 2, 300, 4, 64, device=device).bfloat16()
    truth = both_passes(plain, inputs.double())
    allowed = 2 * (both_passes(plain, inputs) - truth).abs().max()
    for attend in (native, drop_in):
        error = (both_passes(attend, inputs) - truth).abs().max()
        backend = wl.explain(*inputs[:3]).backend
        print(f"{attend.__name__} on {device} ({backend}): error {error:.1e} of {allowed:.1e}")
        assert error <= allowed and backend != "fallback"


def check_modules(package: str) -> None:
    """Each public one is installed, and imports with nothing but the required dependencies."""
    root = importlib.import_module(package)
    assert Path(root.__path__[0]).is_relative_to(sysconfig.get_path("platlib")), root
    for module in pkgutil.walk_packages(root.__path__, f"{package}."):
        # Private modules may need an extra, and public ones import those that they use.
        if "._" not in module.name:
            importlib.import_module(module.name)
    print(package, importlib.metadata.version(package))


def check_one_openmp() -> None:
    """Two would each keep a pool of threads spinning on the same cores."""
    loaded = set(re.findall(r"/\S*/libgomp\S*", Path("/proc/self/maps").read_text()))
    print("OpenMP:", *loaded)
    assert len(loaded) == 1


if __name__ == "__main__":
    warnings.filterwarnings("error", message="warploom")
    torch.manual_seed(0)
    for device in ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]:
        check_attention(device)
    check_one_openmp()
    for package in ("warploom", "xformers"):
        check_modules(package)
