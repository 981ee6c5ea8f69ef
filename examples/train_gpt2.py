"""Trains GPT-2 from the same random weights with warploom's attention and with PyTorch's.

It prints both loss curves and step times. It needs no network: the text is the source of Python's
standard library, a byte a token.
"""

import argparse
import copy
import statistics
import sys
import sysconfig
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import warploom as wl

HEAD_SIZE = 64
TOLERANCE = 0.02  # On the mean relative gap between the curves, which rounding alone opens.
Attention = Callable[[Tensor], Tensor]


def warploom_attention(qkv: Tensor) -> Tensor:
    """With `wl.unbind`, the three gradients are written in place and never stacked."""
    out: Tensor = wl.attention(*wl.unbind(qkv, 2), mask=wl.Mask.causal())
    return out


def pytorch_attention(qkv: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in qkv.unbind(2))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, attention: Attention) -> Tensor:
        x = x + self.out(attention(self.qkv(x).unflatten(2, (3, -1, HEAD_SIZE))).flatten(2))
        return torch.add(x, self.mlp(x))


class GPT2(nn.Module):
    def __init__(self, size: argparse.Namespace) -> None:
        super().__init__()
        self.tokens = nn.Parameter(0.02 * torch.randn(size.vocabulary, size.width))
        self.positions = nn.Parameter(0.02 * torch.randn(size.length, size.width))
        self.blocks = nn.ModuleList(Block(size.width) for _ in range(size.layers))
        self.norm = nn.LayerNorm(size.width)

    def forward(self, tokens: Tensor, attention: Attention) -> Tensor:
        x = F.embedding(tokens, self.tokens) + self.positions
        for block in self.blocks:
            x = block(x, attention)
        return F.linear(self.norm(x), self.tokens)


def make_batches(size: argparse.Namespace) -> Tensor:
    """[steps, batch, length + 1]"""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = torch.frombuffer(bytearray().join(map(Path.read_bytes, files)), dtype=torch.uint8)
    starts = torch.randint(len(text) - size.length, (size.steps, size.batch, 1))
    return text[starts + torch.arange(size.length + 1)].long()


def train(model: GPT2, batches: Tensor, attention: Attention) -> tuple[list[float], float]:
    """Each step's loss, and the median step in milliseconds."""
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
    losses, times = [], []
    for step, batch in enumerate(batches):
        start = time.perf_counter()
        optimizer.param_groups[0]["lr"] = 1e-4 * min(1, (step + 1) / 10)
        with torch.autocast(batch.device.type, torch.bfloat16):
            logits = model(batch[:, :-1], attention)
            loss = F.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())  # Waits for the device.
        times.append(time.perf_counter() - start)
    return losses, 1e3 * statistics.median(times)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    on_gpu = torch.cuda.is_available()
    # GPT-2's own size for a GPU, and a small one for a CPU.
    sizes = {"layers": (12, 2), "width": (768, 128), "vocabulary": (50304, 256)}
    sizes |= {"length": (1024, 256), "batch": (16, 4), "steps": (60, 60)}
    for name, (gpu, cpu) in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=gpu if on_gpu else cpu)
    parser.add_argument("--device", default="cuda" if on_gpu else "cpu")
    return parser.parse_args()


def main() -> int:
    arguments = parse_arguments()
    torch.manual_seed(0)
    batches = make_batches(arguments).to(arguments.device)
    with torch.device(arguments.device):
        model = GPT2(arguments)
        shape = (arguments.batch, arguments.length, 3, arguments.width // HEAD_SIZE, HEAD_SIZE)
        qkv = torch.empty(shape, dtype=torch.bfloat16, requires_grad=True)
    print(f"{sum(p.numel() for p in model.parameters()) / 1e6:.1f} million parameters")
    print(wl.explain(*qkv.unbind(2), mask=wl.Mask.causal()), end="\n\n")

    ours, our_time = train(copy.deepcopy(model), batches, warploom_attention)
    theirs, their_time = train(model, batches, pytorch_attention)
    print(f"{'step':>9}{'warploom':>10}{'PyTorch':>10}")
    for step in sorted({0, *range(arguments.steps - 1, 0, -5)}):
        print(f"{step + 1:9}{ours[step]:10.4f}{theirs[step]:10.4f}")
    print(f"{'ms a step':>9}{our_time:10.1f}{their_time:10.1f}")
    gap = statistics.mean(abs(a - b) / b for a, b in zip(ours, theirs, strict=True))
    print(f"\nThe losses differ by {gap:.3%} on average.")
    return 0 if gap < TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
