"""Every part and every class of head size once, in as few kernel variants as will do."""

import pytest
import torch

from harness.cases import Case
from harness.run import check_all

pytestmark = [pytest.mark.smoke, pytest.mark.capped]

ONE_TILE = {"batch": 1, "heads": 1, "kv_heads": 1, "queries": 128, "keys": 128}
SEVERAL_TILES = {"heads": 4, "kv_heads": 2, "queries": 300, "keys": 450}
RAGGED = {"heads": 4, "kv_heads": 2, "queries": (130, 0, 7, 300), "keys": (130, 9, 0, 421)}

CASES = {
    "d64": Case(),
    "d128_causal": Case(head_size=128, right=0, grad_lse=True),
    "d40_fp16": Case(head_size=40, dtype=torch.float16),
    "d72_window": Case(head_size=72, left=140, right=0),
    "d192_v128_causal": Case(head_size=192, value_size=128, right=0, align="top_left"),
    "d256_causal": Case(head_size=256, right=0),
    "d512": Case(head_size=512),
    "fp32": Case(dtype=torch.float32),
    "bias": Case(bias="1hqk"),
    "dropout": Case(dropout=0.25),
    "pattern": Case(head_size=128, pattern="per_head"),
    "softcap_alibi_sinks_chunk": Case(softcap=2.0, alibi="heads", sinks=True, chunk=200),
    "deterministic": Case(head_size=128, right=0, deterministic=True),
}
RAGGED_CASES = {
    "packed_causal": Case(right=0),
    "gappy_paged": Case(head_size=128, query_layout="gappy", key_layout="paged", page_size=48),
}


# The first shape of each test is the simplest that can be, to tell faults apart.
@pytest.mark.parametrize("name", CASES)
def test_dense(name, backend):
    check_all(backend, [CASES[name].but(**shape) for shape in (ONE_TILE, SEVERAL_TILES)])


@pytest.mark.parametrize("name", RAGGED_CASES)
def test_ragged(name, backend):
    one_tile = ONE_TILE | {"queries": (128, 64), "keys": (128, 64)}
    check_all(backend, [RAGGED_CASES[name].but(**shape) for shape in (one_tile, RAGGED)])


@pytest.mark.only_on("cuda")
@pytest.mark.parametrize("name", ["d64", "d128_causal", "deterministic"])
def test_more_tiles_than_multiprocessors(name, backend):
    check_all(backend, [CASES[name].but(batch=4, heads=24, kv_heads=12, queries=700, keys=700)])
