"""The same call gives the same bits: always in the forward pass, and on request in the backward."""

import pytest
import torch

from harness.cases import DTYPES, Case
from harness.devices import cpu_threads
from harness.run import assert_right, both_passes, placed


@cpu_threads(5)
def differing(backend, inputs, runs, tolerance=0.0):
    """The first results, and the names of those that a later run changed by more than allowed."""
    first = {name: x.detach() for name, x in backend.run(both_passes, inputs).items()}
    allowed = {
        name: tolerance * x.abs().max() if name[0] == "d" else 0 for name, x in first.items()
    }
    changed = dict.fromkeys(first, False)
    for _ in range(runs - 1):
        for name, x in backend.run(both_passes, inputs).items():
            changed[name] |= ~(
                (x == first[name]) | ((x - first[name]).abs() <= allowed[name])
            ).all()
    return first, [name for name, flag in changed.items() if flag]


@pytest.mark.parametrize("dtype", DTYPES)
def test_deterministic_algorithms(dtype, backend):
    case = Case(batch=1, queries=600, keys=600, kv_heads=1, dtype=dtype)
    inputs = placed(case.inputs(), backend.device)
    torch.use_deterministic_algorithms(True)
    try:
        results, changed = differing(backend, inputs, runs=5)
    finally:
        torch.use_deterministic_algorithms(False)
    assert not changed
    assert_right(results, inputs)


# In float32, since rounding to half precision hides most changes in the order of a sum.
STRICT = Case(queries=200, keys=300, heads=4, kv_heads=2, dtype=torch.float32, deterministic=True)
RAGGED = STRICT.but(queries=(70, 140, 30, 65), keys=(300, 200, 150, 270), right=0)
SUMS = {
    "bias_and_sinks": STRICT.but(batch=3, bias="111k", sinks=True),
    "shared_keys": RAGGED.but(key_layout="shared"),
    "shared_pages": RAGGED.but(key_layout="paged", page_size=256),
    "pattern": STRICT.but(head_size=128, pattern="per_head", dtype=torch.bfloat16, keys=600),
    "packed_window": RAGGED.but(left=150, dtype=torch.bfloat16),
}


@pytest.mark.parametrize("case", SUMS.values(), ids=SUMS)
def test_every_sum_of_a_deterministic_backward_has_one_order(case, backend):
    inputs = placed(case.inputs(), backend.device)
    if "block_table" in inputs.tables:
        inputs.tables["block_table"][:, 0] = inputs.tables["block_table"][0, 0].item()
    results, changed = differing(backend, inputs, runs=4)
    assert not changed
    assert_right(results, inputs)


BUSY = Case(batch=4, heads=16, kv_heads=8, queries=700, keys=700, right=0)
RACES = {
    "d64": BUSY,
    "d128_deterministic": BUSY.but(head_size=128, deterministic=True),
    "d256": BUSY.but(head_size=256, right=None),
    "bias": BUSY.but(bias="1hqk", keys=704, constant_bias=True),
    "packed": BUSY.but(queries=tuple(range(0, 600, 37)), keys=tuple(range(0, 600, 37))),
}


@pytest.mark.only_on("cuda")
@pytest.mark.parametrize("case", RACES.values(), ids=RACES)
def test_hundreds_of_runs_show_no_race(case, backend):
    one_last_place = 0 if case.deterministic else torch.finfo(case.dtype).eps
    _, changed = differing(backend, placed(case.inputs(), backend.device), 200, one_last_place)
    assert not changed


@pytest.mark.only_on("cpu")
def test_threads_show_no_race(backend):
    case = Case(batch=1, queries=130, keys=260, kv_heads=1, head_size=8, deterministic=True)
    inputs = placed(case.but(dtype=torch.float32).inputs(), "cpu")
    _, changed = differing(backend, inputs, runs=100)
    assert not changed
