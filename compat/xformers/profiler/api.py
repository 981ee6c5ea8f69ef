import os
from collections.abc import Sequence
from typing import Any

from torch import nn

from warploom.profiler import step
from xformers.profiler.profiler import (
    MemSnapshotsProfiler,
    NsightProfiler,
    PyTorchProfiler,
    PyTorchProfiler_CUDAOnly,
    _Profiler,
)

__all__ = ["DEFAULT_SCHEDULE", "profile", "step"]

DEFAULT_SCHEDULE = (
    (MemSnapshotsProfiler, 0, 2),
    (NsightProfiler, 4, 6),
    (PyTorchProfiler, 6, 7),
    (PyTorchProfiler_CUDAOnly, 7, 8),
)


def profile(
    output_dir: str | os.PathLike[str],
    module: nn.Module | None = None,
    schedule: Sequence[tuple[Any, int, int]] = DEFAULT_SCHEDULE,
) -> _Profiler:
    """A context for a training loop. `schedule` holds (profiler class, first step, end)."""
    return _Profiler(output_dir, schedule, module)
