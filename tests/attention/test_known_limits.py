"""Where half-precision gradients break the error rule.

A score's gradient is weight * (weight's gradient - out . grad_out), and our kernels read `out`
as it was rounded. Where the terms cancel exactly, plain PyTorch gets 0, and we get what that
rounding left. On a CPU, a call whose keys fit one tile does not read `out`.
"""

import pytest
import torch

import warploom as wl
from harness.cases import Case
from harness.run import check

LIMITS = {
    "bias_constant_along_keys": Case(bias="bhq1", bias_dtype=torch.float32),
    "one_key_with_dropout": Case(left=0, right=0, dropout=0.3),
}
limits = pytest.mark.parametrize("case", LIMITS.values(), ids=LIMITS)


@limits
@pytest.mark.xfail(strict=True, reason="the backward pass reads a rounded output")
def test_gradients_that_cancel_exactly(case, backend):
    check(backend, case)


@limits
def test_the_rounded_output_explains_all_of_the_error(case, backend):
    check(backend, case.but(trusts_out=True))


@limits
@pytest.mark.only_on("cpu")
def test_one_tile_of_keys_is_spared(case, backend):
    check(backend, case.but(keys=128))


@pytest.mark.only_on("cpu")
def test_no_rounding_adds_up_over_many_queries_of_few_keys(backend):
    torch.manual_seed(0)
    q, k, v = (3 * torch.randn(1, rows, 1, 8).bfloat16() for rows in (65537, 4, 4))
    k.requires_grad_()
    [ours] = torch.autograd.grad(backend.run(wl.attention, q, k, v, scale=0.18).sum(), k)
    q, k, v = (x.double().transpose(1, 2) for x in (q, k, v))
    [truth] = torch.autograd.grad(((0.18 * q @ k.mT).softmax(-1) @ v).sum(), k)
    # xFormers' bounds for this call.
    torch.testing.assert_close(ours.double(), truth.transpose(1, 2), atol=0.9, rtol=0.1)
