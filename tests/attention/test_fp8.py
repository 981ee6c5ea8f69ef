"""`allow_fp8`: where it applies, and the error rule against the dequantised inputs.

The yardstick is plain PyTorch whose weights are rounded to fp8 too.
"""

import dataclasses
from unittest import mock

import pytest
import torch

import warploom as wl
from harness import compare, oracle
from harness.cases import Case
from harness.poison import poisoned_memory
from harness.run import options_of, placed

SCALED_ROWS = 384
LONG = Case(batch=1, heads=4, kv_heads=1, queries=1901, keys=1903, head_size=128, backward=False)
CASES = {
    "full": LONG,
    "causal_many_tiles": LONG.but(batch=2, heads=8, kv_heads=2, keys=3001, right=0),
    "cut_walks": LONG.but(heads=14, keys=2500),
    "more_queries_than_keys": LONG.but(queries=3900, keys=3400, heads=8, right=0, sinks=True),
    "d72_fp16_strided": LONG.but(head_size=72, dtype=torch.float16, strides="offset_one"),
    "d192_v128": LONG.but(head_size=192, value_size=128),
    "d256": LONG.but(head_size=256, keys=2400, left=2000),
    "every_part": LONG.but(bias="1hqk", softcap=4.0, pattern="per_head"),
}


@pytest.fixture
def hopper():
    if "hopper" not in wl.backends("cuda"):
        pytest.skip("needs a Hopper GPU")


def rounded(x, largest):
    """To fp8, under the power of two that brings `largest` to at most 448."""
    scale = (largest.double() / 448).clamp(min=2.0**-40).log2().ceil().exp2()
    return ((x / scale).float().to(torch.float8_e4m3fn).double() * scale).to(x.dtype)


def dequantized(x):
    blocks = x.split(SCALED_ROWS, 1)
    return torch.cat([rounded(b, b.abs().amax((1, 3), keepdim=True)) for b in blocks], 1)


def coarse_softmax(scores, sinks, softmax=oracle.softmax):
    weights, lse = softmax(scores, sinks)
    return rounded(weights, weights.amax(-1, keepdim=True)), lse


def attend(inputs):
    operands, options = (inputs.q, inputs.k, inputs.v), options_of(inputs) | {"allow_fp8": True}
    assert "quantize" in str(wl.explain(*operands, **options))
    with poisoned_memory(True) as guards:
        out, lse = wl.attention(*operands, **options, return_lse=True)
    assert not list(guards.breaches())
    return out, lse


def check(inputs):
    out, lse = attend(inputs)
    inputs = dataclasses.replace(inputs, **{n: dequantized(getattr(inputs, n)) for n in "qkv"})
    truth = oracle.evaluate(inputs, torch.float64)
    with mock.patch.object(oracle, "softmax", coarse_softmax):
        plain = oracle.evaluate(inputs, out.dtype)
    torch.testing.assert_close(lse.double(), truth["lse"], rtol=0, atol=1 / 16)  # fp8's rounding
    compare.assert_within_rule("out", out, truth["out"], plain["out"])
    # The largest errors lie in a few rows, and would hide a fault in the others.
    assert (out - truth["out"]).norm() < 1.25 * (plain["out"] - truth["out"]).norm()


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_against_the_dequantised_inputs(case, hopper):
    check(placed(case.inputs(), "cuda", case.strides))


@pytest.mark.gpu
@pytest.mark.parametrize("name", "qkv")
def test_each_block_has_its_own_scale(name, hopper):
    inputs = placed(LONG.but(heads=8, kv_heads=2).inputs(), "cuda")
    blocks = getattr(inputs, name).split(SCALED_ROWS, 1)
    for block, factor in zip(blocks, (0.3, 0, 1e-6, 2.5, 1), strict=False):
        block[:, :, 1::2] *= factor
    check(inputs)


@pytest.mark.gpu
def test_values_far_outside_the_range_of_fp8(hopper):
    inputs = placed(LONG.inputs(), "cuda")
    out, _ = attend(inputs)
    scaled = dataclasses.replace(inputs, q=inputs.q * 2**20, k=inputs.k / 2**20, v=inputs.v * 2**50)
    assert torch.equal(attend(scaled)[0], out * 2**50)


@pytest.mark.gpu
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_query_that_is_not_finite_spoils_only_its_row(value, hopper):
    inputs = placed(LONG.inputs(), "cuda")
    expected, _ = attend(inputs)
    inputs.q[0, 700, 1, 5], expected[0, 700, 1] = value, torch.nan
    torch.testing.assert_close(attend(inputs)[0], expected, rtol=0, atol=0.02, equal_nan=True)


def test_other_calls_keep_their_precision(device):
    """Short ones gain nothing, and the backward pass needs the true output."""
    long = LONG if device == "cuda" else LONG.but(queries=70, keys=90)
    for case in (long.but(queries=40, keys=50), long.but(head_size=64), long.but(backward=True)):
        inputs = placed(case.inputs(), device)
        operands = (inputs.q, inputs.k, inputs.v)
        assert torch.equal(wl.attention(*operands, allow_fp8=True), wl.attention(*operands))
