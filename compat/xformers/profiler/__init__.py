"""xFormers' profiler, over `warploom.profiler`."""

from xformers.profiler.api import profile, step
from xformers.profiler.profiler import MemSnapshotsProfiler, NsightProfiler, PyTorchProfiler
from xformers.profiler.slow_ops_profiler import DetectSlowOpsProfiler

__all__ = [
    "DetectSlowOpsProfiler",
    "MemSnapshotsProfiler",
    "NsightProfiler",
    "PyTorchProfiler",
    "profile",
    "step",
]
