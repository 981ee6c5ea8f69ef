"""The back ends that this host can run, and a GPU that hangs or faults."""

import contextlib
import dataclasses
import functools
import time

import torch

import warploom as wl

PATIENCE_SECONDS = 15


@dataclasses.dataclass(frozen=True)
class Backend:
    device: str
    name: str
    shared_memory_kb: int | None = None

    def __str__(self):
        if self.name == "fallback":
            return f"fallback_{self.device}"
        return f"{self.name}{self.shared_memory_kb or ''}"

    def run(self, function, *arguments, **options):
        with wl.use_backend(self.name, shared_memory_kb=self.shared_memory_kb):
            return function(*arguments, **options)


@functools.cache
def host_backends():
    devices = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    found = []
    for device in devices:
        for name in dict.fromkeys([*wl.backends(device), "fallback"]):
            found.append(Backend(device, name))
            if name == "mma":
                found.append(Backend(device, name, shared_memory_kb=99))
    return found


@contextlib.contextmanager
def cpu_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def captured(function):
    """A CUDA graph of `function`, and the tensors that its replays write."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()
    with torch.cuda.graph(graph, stream=stream):
        return graph, function()


class Watchdog:
    """After a hang or a fault, every later use of the GPU by this process would fail too."""

    hung = False

    @classmethod
    def wait(cls, device):
        """Synchronises, or raises if that takes too long."""
        if torch.device(device).type != "cuda":
            return
        done = torch.cuda.Event()
        done.record()
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not done.query():
            if time.monotonic() > deadline:
                cls.hung = True
                raise TimeoutError(f"the GPU is still busy after {PATIENCE_SECONDS} s")
            time.sleep(2e-4)

    @classmethod
    def gpu_is_lost(cls):
        try:
            if not cls.hung:
                cls.wait("cuda")
        except (RuntimeError, TimeoutError):
            return True
        return cls.hung
