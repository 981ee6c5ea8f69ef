"""The checkpoint solver's time, and a transformer block's training step at each memory budget."""

import argparse
import functools
import random
import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import warploom as wl
from warploom.memory._plan import solve

OPERATORS = 1000
HEAD_SIZE, DROPOUT = 64, 0.1
TIMES: dict[str, Callable[[float], float]] = {
    "unrelated to sizes": lambda size: random.lognormvariate(0, 2),
    "within 10% of sizes": lambda size: size * random.uniform(0.9, 1.1),
    "equal to sizes": lambda size: size,
    "sizes plus a constant": lambda size: size + 2**24 / 10,
    "sizes less a constant": lambda size: max(size - 2**24 / 10, 0),
    "on an arc over sizes": lambda size: (size * (2**26 - size)) ** 0.5,
    "sizes to the power 1.5": lambda size: size**1.5,
}


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norms[0](x)).unflatten(-1, (3, -1, HEAD_SIZE)).unbind(2)
        mixed = wl.attention(q, k, v, mask=wl.Mask.causal(), dropout=DROPOUT)
        x = x + self.out(mixed.flatten(2))
        out: Tensor = x + self.down(F.gelu(self.up(self.norms[1](x))))
        return out


def time_solver() -> None:
    print(f"| Times of {OPERATORS} operators | Median, ms | Worst, ms |\n| --- | --- | --- |")
    random.seed(0)
    for name, time_of in TIMES.items():
        durations = []
        for percent in range(2, 100, 4):
            sizes = [random.randrange(1, 2**24) for _ in range(OPERATORS)]
            times = [time_of(size) for size in sizes]
            start = time.thread_time()
            solve(times, sizes, sum(sizes) * percent / 100)
            durations.append(1000 * (time.thread_time() - start))
        print(f"| {name} | {statistics.median(durations):.1f} | {max(durations):.1f} |")


def time_steps(device: torch.device, tokens: int, width: int, rounds: int) -> None:
    def now() -> float:
        if device.type == "cpu":
            return time.thread_time()  # Of the only thread, so that other load counts for little.
        torch.accelerator.synchronize(device)
        return time.perf_counter()

    torch.set_num_threads(1)
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    block = Block(width).to(device, dtype)
    x = torch.randn(1, tokens, width, device=device, dtype=dtype, requires_grad=True)
    forwards: dict[str, Callable[[Tensor], Tensor]] = {
        "full": functools.partial(checkpoint, block, use_reentrant=False),
        "none": block,
        "default policy": functools.partial(wl.memory.checkpoint, block),
    }
    for budget in (0, 0.25, 0.5, 1):
        forwards[f"budget {budget}"] = wl.memory.selective_checkpoint_wrapper(block, budget)
    durations: dict[str, list[float]] = {name: [] for name in forwards}
    for _ in range(1 + rounds):
        for name, forward in forwards.items():
            start = now()
            torch.autograd.grad(forward(x).sum(), (x, *block.parameters()))
            durations[name].append(now() - start)
    print("| Checkpoint | Step, ms | Share of full | Plan |\n| --- | --- | --- | --- |")
    for name, found in durations.items():  # The first round warms up, and plans.
        shares = [ours / full for ours, full in zip(found, durations["full"], strict=True)]
        seconds, share = statistics.median(found[1:]), statistics.median(shares[1:])
        plan = getattr(forwards[name], "policy_fn", "")
        print(f"| {name} | {1000 * seconds:.1f} | {share:.2f} | {plan} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=25)
    arguments = parser.parse_args()
    time_solver()
    print()
    time_steps(arguments.device, arguments.tokens, arguments.width, arguments.rounds)


if __name__ == "__main__":
    main()
