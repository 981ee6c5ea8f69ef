"""Calls from many threads at once, and from the forked workers of a data loader."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import warploom as wl
from harness.devices import cpu_threads

THREADS = 8


def many_ops(x):
    """Both passes of one op from each family, all with results that repeat bit for bit."""
    x = x.detach().requires_grad_()
    q = wl.apply_rope(x, wl.Rope())
    halves = [wl.attention(q, k, k, deterministic=True, return_lse=True) for k in x.chunk(2, 1)]
    out, _ = wl.merge_attention(*map(list, zip(*halves, strict=True)))
    out = wl.gate(wl.rms_norm(out, None), wl.softmax(out))
    return [out.detach(), *torch.autograd.grad(out, x, x.detach())]


def operand(seed, device="cpu"):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(2, 200, 4, 88, generator=generator).to(device, torch.float16)


def assert_same(found, expected):
    assert all(torch.equal(x, y) for x, y in zip(found, expected, strict=True))


def test_threads_get_what_one_thread_gets(device):
    """On a GPU each has a stream of its own, and they race to compile: this head size is new."""
    start = threading.Barrier(THREADS)

    def work(seed):
        torch.set_num_threads(2)
        stream = torch.cuda.Stream() if device == "cuda" else None
        with torch.cuda.stream(stream), torch.autograd.set_multithreading_enabled(False):
            x = operand(seed, device)
            start.wait(60)
            return [[result.cpu() for result in many_ops(x)] for _ in range(3)]

    with cpu_threads(2), ThreadPoolExecutor(THREADS) as pool:
        for seed, runs in enumerate(list(pool.map(work, range(THREADS)))):
            expected = [result.cpu() for result in many_ops(operand(seed, device))]
            for results in runs:
                assert_same(results, expected)


class Computed(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, seed):
        x = operand(seed)
        # A worker starts with one thread. With more, OpenMP would wait for its parent's.
        with torch.no_grad(), cpu_threads(2):
            return wl.softmax(wl.attention(wl.apply_rope(x, wl.Rope()), x, x))


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_the_forked_workers_of_a_data_loader():
    expected = [Computed()[seed] for seed in range(4)]
    loader = torch.utils.data.DataLoader(
        Computed(), batch_size=None, num_workers=2, multiprocessing_context="fork", timeout=60
    )
    for found, right in zip(loader, expected, strict=True):
        torch.testing.assert_close(found, right)
