"""Paths that only the mma.sync kernels have, whichever GPU back end hands the call to them."""

import pytest
import torch

import warploom as wl
from harness.cases import Case
from harness.run import assert_right, both_passes, check, placed

pytestmark = [pytest.mark.only_on("cuda"), pytest.mark.capped]

RAGGED = Case(queries=(70, 0, 33), keys=(150, 20, 97), heads=2, kv_heads=1, right=0)
WIDE = {
    "rows_from_global_memory": RAGGED.but(
        head_size=512, dtype=torch.float32, key_layout="paged", bias="bhqk", query_layout="padded"
    ),
    "slices_of_shared_keys": RAGGED.but(
        head_size=328, value_size=504, key_layout="shared", deterministic=True, dropout=0.2
    ),
    "many_tiles_from_global_memory": Case(
        heads=16, kv_heads=4, head_size=328, value_size=504, dtype=torch.float32, right=0
    ),
    "eight_warps_of_pieces": RAGGED.but(head_size=184, value_size=192, dtype=torch.float32),
    "traded_pieces": Case(head_size=136, value_size=120, dtype=torch.float32, dropout=0.2),
}


@pytest.mark.parametrize("case", WIDE.values(), ids=WIDE)
def test_heads_too_wide_for_one_warp(case, backend):
    check(backend, case)


def test_a_page_that_one_table_names_many_times(backend):
    case = RAGGED.but(key_layout="paged", page_size=5, dtype=torch.float32, deterministic=True)
    inputs = placed(case.inputs(), backend.device)
    table = inputs.tables["block_table"]
    table[:, :4] = table[0, 0].item()
    first, *others = (backend.run(both_passes, inputs) for _ in range(4))
    assert_right(first, inputs)
    assert all(torch.equal(other[name], first[name]) for other in others for name in first)


def test_float32_does_not_drift_along_a_long_row(backend):
    """Tensor cores round sums towards zero, which shows when all the terms have one sign."""
    case = Case(batch=1, heads=1, queries=64, keys=32768, dtype=torch.float32, backward=False)
    inputs = placed(case.inputs(), backend.device)
    inputs.v = torch.full_like(inputs.v, 1.7)
    out = backend.run(wl.attention, inputs.q, inputs.k, inputs.v)
    assert (out / 1.7 - 1).abs().max() < 5e-6
    assert (out.double() / 1.7 - 1).mean().abs() < 5e-7
