"""A missing barrier shows as a rare wrong bit, and only when the timing is disturbed."""

import os

import pytest
import torch

from harness.families import FAMILIES, forcing, runs_here

REPEATS = int(os.environ.get("WARPLOOM_TEST_REPEATS", 1000))


class Neighbour:
    """A second stream that takes multiprocessors and bandwidth, in uneven bursts."""

    def __init__(self):
        self.stream = torch.cuda.Stream()
        with torch.cuda.stream(self.stream):
            self.matrix = torch.zeros(4096, 2048, dtype=torch.bfloat16, device="cuda")

    def disturb(self, turn):
        # Without this it might run far ahead, and be idle for the later turns.
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            rows = self.matrix[: 256 << turn % 5]
            torch.mm(rows, self.matrix.T).neg_()


def bits(results):
    return torch.cat([x.detach().contiguous().view(-1).view(torch.uint8) for x in results])


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if family.repeats])
def test_every_repeat_gives_the_same_bits_beside_a_busy_stream(name):
    family = FAMILIES[name]
    if not runs_here(family):
        pytest.skip(f"needs the {family.backend} back end")
    call, neighbour, graph = family.prepare(), Neighbour(), torch.cuda.CUDAGraph()
    # A replay costs the host next to nothing, so the two streams really overlap.
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with forcing(family.backend), torch.cuda.stream(stream):
        first = bits(call())
        differing = torch.zeros((), dtype=torch.int64, device="cuda")
        with torch.cuda.graph(graph, stream=stream):
            differing += (bits(call()) != first).any()
        for turn in range(REPEATS):
            neighbour.disturb(turn)
            graph.replay()
        assert first.any()
        assert differing.item() == 0
