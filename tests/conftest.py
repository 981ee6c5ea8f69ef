"""A test that takes `backend` runs on each back end of the host, and one that takes `device` on
each device. Their GPU cases carry the mark `gpu`.
"""

import os

import pytest
import torch

from harness.cases import DTYPE_NAMES
from harness.devices import Watchdog, host_backends
from warploom.models._registry import ATTENTIONS, FEEDFORWARDS, POSITIONS

MARKERS = [
    "gpu: needs a CUDA GPU",
    "smoke: a quick subset that touches every part of attention, in both passes",
    "decode: attention over a cache, without gradients",
    "fallback: `backend` also takes the plain PyTorch fallback",
    "capped: `backend` also takes the mma kernels within 99 KB, which have tiles of their own",
    "only_on(device): `backend` takes only the back ends of this device",
]
GPU_TIMEOUT_SECONDS = 90


@pytest.fixture(autouse=True)
def forget_registered_layers():
    """A name can be registered only once, and which tests share a process is chance."""
    before = [(kind.classes, dict(kind.classes)) for kind in (ATTENTIONS, FEEDFORWARDS, POSITIONS)]
    yield
    for classes, kept in before:
        classes.clear()
        classes.update(kept)


def pytest_configure(config):
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)
    if hasattr(config, "workerinput"):
        torch.set_num_threads(1)  # The workers of pytest-xdist already fill the cores.
    if config.pluginmanager.hasplugin("terminal") and config.option.tbstyle == "no":
        config.pluginmanager.register(FailuresAsTheyCome(config))


def pytest_make_parametrize_id(val):
    return DTYPE_NAMES.get(val) if isinstance(val, torch.dtype) else None


# Last, so that one case meets all back ends in a row and they share the oracle's answer.
@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc):
    def on(device, value):
        return pytest.param(value, id=str(value), marks=[pytest.mark.gpu] * (device == "cuda"))

    test = metafunc.definition
    given = {name for mark in test.iter_markers("parametrize") for name in names_in(mark)}
    wanted = set(metafunc.fixturenames) - given - set(metafunc._arg2fixturedefs)
    if "backend" in wanted:
        only = test.get_closest_marker("only_on")
        backends = [
            on(backend.device, backend)
            for backend in host_backends()
            if (only is None or backend.device in only.args)
            and (backend.name != "fallback" or test.get_closest_marker("fallback"))
            and (backend.shared_memory_kb is None or test.get_closest_marker("capped"))
        ]
        metafunc.parametrize("backend", backends)
    if "device" in wanted:
        metafunc.parametrize("device", [on(device, device) for device in ("cpu", "cuda")])


def names_in(parametrize):
    names = parametrize.args[0]
    return names.replace(",", " ").split() if isinstance(names, str) else names


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("gpu") is None:
            continue
        if not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))
        elif hasattr(config.option, "timeout"):  # pytest-timeout is loaded.
            # No signal handler gets to run while a thread waits for the GPU.
            item.add_marker(pytest.mark.timeout(GPU_TIMEOUT_SECONDS, method="thread"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_logreport(report):
    yield
    if report.failed and torch.cuda.is_initialized() and Watchdog.gpu_is_lost():
        if "PYTEST_XDIST_WORKER" in os.environ:
            os._exit(1)  # The report has been sent, and a new worker takes the remaining tests.
        pytest.exit(f"{report.nodeid} left the GPU unusable:\n{report.longreprtext}")


class FailuresAsTheyCome:
    """With --tb=no, prints each failure's message at once, so that a run cut short still tells."""

    def __init__(self, config):
        self.config = config

    def pytest_runtest_logreport(self, report):
        if report.failed and not hasattr(self.config, "workerinput"):
            crash = getattr(report.longrepr, "reprcrash", None)
            message = crash.message if crash else str(report.longrepr)
            terminal = self.config.pluginmanager.get_plugin("terminalreporter")
            terminal.write(f"\n{report.nodeid.split('::')[-1]}: {message[:1500]}\n", flush=True)
