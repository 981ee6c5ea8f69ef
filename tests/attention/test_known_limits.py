"""Where half-precision gradients break the error rule.

A score's gradient is weight * (weight's gradient - out . grad_out), and our kernels read `out`
as it was rounded. Where the terms cancel exactly, plain PyTorch gets 0, and we get what that
rounding left.
"""

import pytest
import torch

from harness.cases import Case
from harness.run import check

LIMITS = {
    "bias_constant_along_keys": Case(bias="bhq1", bias_dtype=torch.float32),
    "one_key_with_dropout": Case(keys=1, dropout=0.3),
}
pytestmark = pytest.mark.parametrize("case", LIMITS.values(), ids=LIMITS)


@pytest.mark.xfail(strict=True, reason="the backward pass reads a rounded output")
def test_gradients_that_cancel_exactly(case, backend):
    check(backend, case)


def test_the_rounded_output_explains_all_of_the_error(case, backend):
    check(backend, case.but(trusts_out=True))
