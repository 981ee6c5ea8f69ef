"""Dropout is one pure function of its seed on every back end, in both passes."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import warploom as wl
from harness.cases import DTYPES, Case
from harness.run import assert_right, check, check_all, forward, placed, upcoming_seed

pytestmark = pytest.mark.fallback


@pytest.mark.parametrize("dtype", DTYPES)
def test_identity_values_reveal_the_mask(dtype, backend):
    inputs = Case(queries=128, keys=128, right=0, dropout=0.25, dtype=dtype).inputs()
    inputs.q.zero_()
    halves = []
    for identity in torch.eye(128, dtype=dtype).chunk(2, dim=1):
        inputs.v[:] = identity[:, None]
        halves.append(check(backend, inputs)["out"])
    # Query i gives each of its i + 1 keys the same weight.
    weights = torch.cat(halves, -1).transpose(1, 2).float() * torch.arange(1, 129)[:, None]
    weights = weights[..., torch.ones(128, 128, dtype=torch.bool).tril()]
    kept = weights[weights != 0]
    assert len(kept) / weights.numel() == pytest.approx(0.75, abs=0.01)
    torch.testing.assert_close(kept, torch.full_like(kept, 4 / 3), rtol=2**-7, atol=0)


def test_extreme_rates(backend):
    case = Case(queries=70, keys=140, grad_lse=True)
    check_all(backend, [case.but(dropout=rate) for rate in (1e-6, 1e-3, 0.9, 1.0)])


def test_bits_follow_the_sequence_and_the_head_of_q(backend):
    case = Case(queries=(9, 131, 30), keys=(20, 140, 9), heads=4, kv_heads=2, dropout=0.5)
    check_all(backend, [case, case.but(query_layout="gappy", key_layout="left_padded", left=40)])


def test_each_call_draws_a_new_mask_from_the_generator(backend):
    inputs = placed(Case(dropout=0.25, backward=False).inputs(), backend.device)
    outs = []
    for _ in range(2):
        torch.manual_seed(1)
        outs += [backend.run(forward, inputs)["out"] for _ in range(2)]
    assert not torch.equal(outs[0], outs[1])
    assert torch.equal(torch.cat(outs[:2]), torch.cat(outs[2:]))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_recomputes_the_same_mask(reentrant, dtype, backend):
    inputs = placed(Case(queries=70, keys=90, dropout=0.25, dtype=dtype).inputs(), backend.device)

    def attend(q, k, v):
        return wl.attention(q, k, v, dropout=inputs.dropout)

    def train():
        out = checkpoint(attend, inputs.q, inputs.k, inputs.v, use_reentrant=reentrant)
        torch.rand(1000, device=backend.device)
        out.backward(inputs.grad_out)
        return {"out": out} | {f"d{name}": leaf.grad for name, leaf in inputs.leaves().items()}

    seed = upcoming_seed(backend.device)
    assert_right(backend.run(train), inputs, seed)
