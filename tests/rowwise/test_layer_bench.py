"""The benchmark's plain definitions are those of our layers."""

import pytest
import torch

from warploom.bench import fused, rowwise
from warploom.bench.timing import Method


@pytest.mark.parametrize("name", rowwise.OPS)
def test_a_row_runs_and_agrees(name):
    runner = fused.Runner(torch.device("cpu"), ["eager"], Method(1, 0, 0), lambda record: None)
    row = runner.measure(rowwise.layer(name, 64, 48), ["forward", "backward"])
    assert [cell.problem for cells in row.values() for cell in cells.values()] == [None] * 4
