"""Trains `examples/train_gpt.py` in both forms, by turns, from the same weights and batches.

It takes that example's arguments, and prints the loss curves and the tokens a second.
"""

import argparse
import importlib
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch

from warploom import bench

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))
example: Any = importlib.import_module("train_gpt")

STEPS_A_TURN = 10
TOLERANCE = 0.02  # On the mean relative gap between the curves, which rounding alone opens.


def turn(trainer: Any, steps: int) -> tuple[list[float], float]:
    """Each step's loss, and the seconds for one."""
    start = time.perf_counter()
    losses = torch.stack([trainer.step() for _ in range(steps)]).tolist()  # Waits for the device.
    return losses, (time.perf_counter() - start) / steps


def race(trainers: dict[str, Any], size: argparse.Namespace) -> int:
    losses = {name: turn(trainer, 1)[0] for name, trainer in trainers.items()}  # Compiles.
    seconds: dict[str, list[float]] = {name: [] for name in trainers}
    for done in bench.progress(range(1, size.steps, STEPS_A_TURN)):
        for name, trainer in trainers.items():
            more, each = turn(trainer, min(STEPS_A_TURN, size.steps - done))
            losses[name] += more
            seconds[name].append(each)

    rows = {
        f"loss at step {step + 1}": {name: f"{curve[step]:.4f}" for name, curve in losses.items()}
        for step in sorted({0, *range(size.steps - 1, 0, -STEPS_A_TURN)})
    }
    medians = {name: statistics.median(found) for name, found in seconds.items()}
    rows["ms a step"] = {name: f"{1000 * s:.1f}" for name, s in medians.items()}
    rows["tokens a second"] = {name: f"{size.tokens / s:,.0f}" for name, s in medians.items()}
    print(bench.markdown_table(rows))
    gap = statistics.mean(abs(a - b) / b for a, b in zip(*losses.values(), strict=True))
    print(f"\nwarploom is {medians['plain'] / medians['warploom']:.3f} times as fast.")
    print(f"The losses differ by {gap:.3%} on average.")
    return 0 if gap < TOLERANCE else 1


def main() -> int:
    size = example.parse_arguments()
    if size.steps < 2:
        sys.exit("training.py: --steps needs to be at least 2, since the first is not timed")
    text = example.load_text(size)
    trainers = {
        name: example.Trainer(argparse.Namespace(**vars(size) | {"plain": name == "plain"}), text)
        for name in ("warploom", "plain")
    }
    return race(trainers, size)


if __name__ == "__main__":
    sys.exit(main())
