"""Lengths and head sizes around every tile and vector, and work split every way it can be."""

import pytest
import torch

from harness.cases import Case
from harness.devices import cpu_threads
from harness.run import check, check_all

pytestmark = pytest.mark.capped

WIDTHS = (16, 32, 64, 80, 96, 128, 160, 192, 256)
EDGES = (1, 2, 3, 8, *(width + step for width in WIDTHS for step in (-1, 0, 1)))
# Both orders pair the short with the long, so each edge meets each axis at little cost.
EDGE_PAIRS = list(zip(EDGES, reversed(EDGES), strict=True))

# Each of these has tiles of its own on a GPU.
TILINGS = {
    "d64": Case(),
    "d128": Case(head_size=128),
    "d256": Case(head_size=256),
    "fp32": Case(dtype=torch.float32),
}
tilings = pytest.mark.parametrize("case", TILINGS.values(), ids=TILINGS)


@tilings
def test_lengths(case, backend):
    case = case.but(batch=1, heads=1)
    check_all(backend, [case.but(queries=queries, keys=keys) for queries, keys in EDGE_PAIRS])


@tilings
def test_causal_diagonals(case, backend):
    case = case.but(batch=1, heads=1, right=0)
    shapes = [(257, 257), (129, 192), (129, 193), (130, 257), (257, 129), (385, 64), (1, 385)]
    cases = [case.but(queries=queries, keys=keys) for queries, keys in shapes]
    check_all(backend, cases + [case.but(align="top_left") for case in cases[3:]])


@pytest.mark.parametrize("head_size", [64, 128])
def test_window_edges(head_size, backend):
    case = Case(batch=1, heads=1, queries=390, keys=400, head_size=head_size)
    reaches = [(63, 0), (64, 1), (127, 0), (128, None), (129, 127), (0, 128), (191, 65), (None, 80)]
    check_all(backend, [case.but(left=left, right=right) for left, right in reaches])


@pytest.mark.parametrize("right", [None, 0], ids=["full", "causal"])
def test_packed_lengths(right, backend):
    case = Case(heads=1, queries=EDGES, keys=EDGES, right=right)
    check_all(backend, [case, case.but(keys=EDGES[::-1])])


def test_few_queries_in_groups_of_heads(backend):
    case = Case(batch=2, keys=300, kv_heads=1, right=0, backward=False)
    shapes = [(1, 1), (1, 3), (1, 8), (2, 4), (3, 5), (4, 16), (9, 2)]
    check_all(backend, [case.but(queries=queries, heads=heads) for queries, heads in shapes])


@pytest.mark.parametrize(("head_size", "value_size"), [(96, 96), (160, 160), (64, 256), (320, 136)])
def test_head_sizes_between_tiles(head_size, value_size, backend):
    check(backend, Case(batch=1, head_size=head_size, value_size=value_size, right=0))


@pytest.mark.only_on("cpu")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("queries", [2, 35])
def test_head_sizes_around_vectors(queries, dtype, backend):
    sizes = (2, 3, 4, 5, 8, 9, 15, 16, 17, 31, 32, 33, 47, 48, 49, 63, 65, 80, 97, 129, 600)
    case = Case(batch=1, heads=1, queries=queries, keys=37, dtype=dtype)
    cases = [case.but(head_size=a, value_size=b) for a, b in zip(sizes, sizes[::-1], strict=True)]
    check_all(backend, cases + [case.but(backward=False) for case in cases])


def test_heads_without_elements(backend):
    case = Case(queries=20, keys=30, grad_lse=True, head_size=8, value_size=8)
    check_all(backend, [case.but(head_size=0), case.but(value_size=0)])


@pytest.mark.parametrize("deterministic", [False, True])
def test_few_keys_for_many_queries(deterministic, backend):
    """Too few tiles of keys to go round, so the backward pass splits heads and queries too."""
    case = Case(batch=1, keys=77, kv_heads=1, head_size=128, deterministic=deterministic)
    cases = [
        case.but(queries=2100, heads=1),
        case.but(queries=200, heads=12),
        case.but(queries=900, keys=300, heads=3, right=0, align="top_left"),
    ]
    check_all(backend, cases)


@pytest.mark.only_on("cpu")
@pytest.mark.parametrize("threads", [1, 2, 3, 7])
def test_thread_counts(threads, backend):
    case = Case(batch=1, queries=140, keys=300, head_size=24, dtype=torch.float32)
    cases = [
        case.but(heads=1, right=0),
        case.but(heads=4, kv_heads=1, batch=2, bias="111k", sinks=True),
        case.but(queries=1, keys=2000, heads=2, kv_heads=1, backward=False),
        case.but(queries=(70, 0, 130), keys=(150, 5, 140), key_layout="shared"),
    ]
    with cpu_threads(threads):
        check_all(backend, cases)


MANY = {"batch": 4, "heads": 16, "queries": 700, "keys": 700}
RAGGED = tuple((37 * i * i) % 400 for i in range(24))
MANY_TILES = {
    "empty_tiles": Case(**MANY).but(keys=300, right=0),
    "one_step": Case(**MANY).but(keys=50, dtype=torch.float16),
    "long": Case(batch=1, heads=2, queries=4000, keys=5000, head_size=128, right=0),
    "window": Case(**MANY, kv_heads=4, head_size=72, left=100, right=0),
    "d256": Case(**MANY, head_size=256, right=0),
    "d512": Case(**MANY, head_size=512).but(batch=2, keys=200),
    "fp32": Case(**MANY, dtype=torch.float32),
    "bias": Case(**MANY, bias="1hqk").but(keys=704),
    "dropout": Case(**MANY, dropout=0.1).but(keys=200),
    "pattern": Case(**MANY, head_size=128, pattern="per_head", left=200),
    "packed": Case(heads=12, queries=RAGGED, keys=RAGGED, right=0),
    "many_sequences": Case(heads=1, queries=(1, 0, 2) * 400, keys=(3, 1, 0, 2) * 300),
}


@pytest.mark.only_on("cuda")
@pytest.mark.parametrize("case", MANY_TILES.values(), ids=MANY_TILES)
def test_persistent_blocks_take_many_tiles(case, backend):
    check(backend, case)
