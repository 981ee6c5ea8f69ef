"""Faults that users of attention libraries really met, on every back end and in every dtype."""

import math

import pytest
import torch

from harness.cases import DTYPES, Case
from harness.run import check, check_all
from harness.strides import STRIDES

pytestmark = [pytest.mark.fallback, pytest.mark.parametrize("dtype", DTYPES)]


def test_no_visible_key(dtype, backend):
    inputs = Case(queries=70, keys=136, bias="bhqk", dtype=dtype).inputs()
    rows = [0, 33, 69]
    inputs.bias[:, :, rows] = inputs.bias[:, 1] = -math.inf
    results = check(backend, inputs)
    for name in ("out", "dq"):
        assert not results[name][:, rows].any(), name
        assert not results[name][:, :, 1].any(), name


def test_first_tiles_all_masked(dtype, backend):
    inputs = Case(batch=1, queries=70, keys=648, bias="bhqk", dtype=dtype).inputs()
    inputs.bias[:, :, 0::3, :600] = inputs.bias[:, :, 1::3, -600:] = -math.inf
    check(backend, inputs)


def test_finfo_min_on_the_first_keys(dtype, backend):
    inputs = Case(queries=40, keys=200, bias="bhqk", dtype=dtype).inputs()
    inputs.bias[..., :128] = torch.finfo(dtype).min
    check(backend, inputs)


@pytest.mark.parametrize("keys", [72, 200])
def test_finfo_min_on_whole_rows(keys, dtype, backend):
    inputs = Case(queries=40, keys=keys, bias="bhqk", dtype=dtype).inputs()
    inputs.bias[:, :, 3:11] = torch.finfo(dtype).min
    out = check(backend, inputs)["out"]
    if dtype != torch.float16:  # Whose least value does not swallow a score.
        mean = inputs.v.double().mean(1)
        torch.testing.assert_close(out[:, 3].double(), mean, atol=torch.finfo(dtype).eps, rtol=0)


@pytest.mark.parametrize("queries", [1, 40])
def test_very_negative_logits(queries, dtype, backend):
    inputs = Case(queries=queries, keys=72, dtype=dtype).inputs()
    inputs.q.fill_(256)
    inputs.k.fill_(-256)
    results = check(backend, inputs, only=("out", "lse", "dv"))
    assert results["dq"].isfinite().all()
    assert results["dk"].isfinite().all()


@pytest.mark.parametrize("name", ["q", "k", "v", "bias"])
def test_nan_is_not_swallowed(name, dtype, backend):
    for keys in (3, 72):
        case = Case(queries=40, keys=keys, bias="bhqk" if name == "bias" else None, dtype=dtype)
        inputs = case.inputs()
        getattr(inputs, name)[1, 1, 1, 2] = math.nan
        assert check(backend, inputs)["out"].isnan().any()


def test_nan_in_unused_cache(dtype, backend):
    case = Case(keys=(1, 67, 130), dtype=dtype)
    layouts = ("padded", "gappy")
    check_all(backend, [case.but(queries=n, key_layout=to) for to in layouts for n in (1, 40)])


def test_nan_next_door(dtype, backend):
    inputs = Case(queries=(5, 37, 50), keys=(5, 37, 50), dtype=dtype).inputs()
    for tensor in (inputs.q, inputs.k, inputs.v, inputs.grad_out):
        tensor[:, :5] = tensor[:, 42:] = math.nan
    assert check(backend, inputs)["dk"][:, 5:42].isfinite().all()


def test_empty_sequences(dtype, backend):
    case = Case(queries=(0, 70, 5, 0, 9, 0), keys=(40, 33, 0, 0, 80, 7), dtype=dtype)
    assert not check(backend, case)["dk"][:, :40].any()


def test_empty_tensors(dtype, backend):
    empties = [{"keys": 0}, {"queries": 0}, {"batch": 0}, {"queries": 0, "keys": 0}, {"heads": 0}]
    biases = (None, "1h11", "1hqk")
    cases = [Case(dtype=dtype, bias=bias, **empty) for bias in biases for empty in empties]
    ragged = Case(dtype=dtype, query_layout="trimmed", key_layout="trimmed")
    check_all(backend, cases + [ragged.but(queries=none, keys=none) for none in ((), (0, 0))])


@pytest.mark.parametrize("scale", [0.0, -0.125])
def test_scale_zero_or_negative(scale, dtype, backend):
    case = Case(queries=70, keys=136, scale=scale, dtype=dtype)
    check_all(backend, [case, case.but(right=0), case.but(bias="bhqk")])


def test_unaligned_bias(dtype, backend):
    case = Case(queries=43, keys=77, bias="bhqk", dtype=dtype)
    layouts = ("contiguous", "transposed", "offset_one", "last_stride_two")
    check_all(backend, [case.but(strides=("contiguous",) * 4 + (name,)) for name in layouts])


def test_broadcast_bias(dtype, backend):
    case = Case(batch=3, queries=70, keys=136, dtype=dtype)
    check_all(backend, [case.but(bias=axes) for axes in ("1hqk", "b11k", "11qk")])


@pytest.mark.parametrize(
    ("head_size", "value_size"),
    [(1, 1), (7, 7), (46, 46), (72, 72), (512, 512), (100, 24), (192, 128)],
)
def test_odd_head_sizes(head_size, value_size, dtype, backend):
    case = Case(batch=1, queries=70, keys=136, head_size=head_size, value_size=value_size)
    check(backend, case.but(dtype=dtype))


def test_strided_inputs(dtype, backend):
    case = Case(queries=70, keys=136, heads=4, kv_heads=2, dtype=dtype)
    check_all(backend, [case.but(strides=name) for name in STRIDES])


def test_large_batch(dtype, backend):
    check(backend, Case(batch=65540, queries=2, keys=3, heads=1, head_size=8, dtype=dtype))


def test_paged_cache(dtype, backend):
    case = Case(queries=(3, 70, 1), keys=(300, 70, 49), key_layout="paged", dtype=dtype)
    check_all(backend, [case.but(page_size=size) for size in (16, 48, 256)])


@pytest.mark.parametrize("lengths", [150, (5, 150, 37)], ids=["dense", "packed"])
def test_window_off_by_one(lengths, dtype, backend):
    case = Case(queries=lengths, keys=lengths, right=0, dtype=dtype)
    check_all(backend, [case.but(left=left) for left in (0, 1, 3, 63)])


def test_causal_not_square(dtype, backend):
    cases = [
        Case(queries=queries, keys=keys, right=0, align=align, dtype=dtype)
        for queries, keys in ((3, 130), (130, 40))
        for align in ("top_left", "bottom_right")
    ]
    check_all(backend, cases)
