"""Newton-Schulz against float64, and Muon against PyTorch's."""

import copy
from random import Random

import pytest
import torch

import warploom as wl
from harness.compare import assert_within_rule
from harness.products import forced_kernels, has_kernels

QUINTIC = (3.4445, -4.7750, 2.0315)
CONVERGING = (15 / 8, -10 / 8, 3 / 8)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def plain(g, triples):
    x = g.reshape(-1, *g.shape[-2:])
    is_tall = g.shape[-2] > g.shape[-1]
    x = (x.mT if is_tall else x) / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for a, b, c in triples:
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if is_tall else x).reshape(g.shape)


def check(g, triples):
    with forced_kernels(g.device.type) as answers:
        ours = wl.optim.newton_schulz(g, coefficients=triples, dtype=g.dtype)
    is_aligned = min(g.shape[-2:]) % 8 == 0 and g.shape[-1] % 8 == 0
    assert answers == [has_kernels(g.device.type, g.dtype) and is_aligned]
    assert ours.dtype == g.dtype
    assert_within_rule("out", ours, plain(g.double(), triples), plain(g, triples))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(136, 200), (2, 3, 203, 72), (7, 5), (520, 528)], ids=str)
def test_matches_float64(device, dtype, shape):
    check(torch.randn(shape, device=device, dtype=dtype), [QUINTIC] * 5)


def test_random_shapes_and_steps(device):
    draw = Random(2)
    for _ in range(12):
        shape = (draw.randint(1, 3), 8 * draw.randint(1, 36), 8 * draw.randint(1, 36))
        g = torch.randn(shape, device=device, dtype=torch.bfloat16)
        triples = [draw.choice([QUINTIC, CONVERGING]) for _ in range(draw.randint(1, 4))]
        check(g.mT if draw.random() < 0.5 else g, triples)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(4096, 4096), (23, 760, 1016)], ids=str)
def test_many_tiles(shape):
    check(torch.randn(shape, device="cuda", dtype=torch.bfloat16), [QUINTIC] * 5)


def test_the_last_coefficients_repeat_and_reach_the_polar_factor():
    g = torch.randn(20, 30, dtype=torch.float64)
    u, _, vt = torch.linalg.svd(g, full_matrices=False)
    found = wl.optim.newton_schulz(g, coefficients=[QUINTIC, CONVERGING], steps=14, dtype=g.dtype)
    torch.testing.assert_close(found, u @ vt)


@pytest.mark.parametrize("scale", [1e-9, 1e6])
def test_float16_takes_gradients_outside_its_range(scale):
    g = torch.randn(16, 24)
    found = wl.optim.newton_schulz(g * scale, eps=1e-20, dtype=torch.float16)
    assert_within_rule(
        "out", found, plain(g.double(), [QUINTIC] * 5), plain(g.half(), [QUINTIC] * 5)
    )


@pytest.mark.parametrize("shape", [(8, 16), (0, 8), (8, 0), (0, 8, 8)], ids=str)
def test_zeros_and_empty_matrices_stay_so(device, shape):
    g = torch.zeros(shape, device=device, dtype=torch.bfloat16)
    assert torch.equal(wl.optim.newton_schulz(g), g)


def test_the_input_is_left_alone():
    g = torch.randn(8, 8, dtype=torch.bfloat16)
    before = g.clone()
    unit = wl.optim.newton_schulz(g, steps=0)
    wl.optim.newton_schulz(g)
    assert torch.equal(g, before) and torch.equal(unit, g / g.norm())


def parameters_on(device):
    shapes = [(16, 40), (40, 16), (16, 40), (5, 3)]
    return [torch.nn.Parameter(torch.randn(shape, device=device)) for shape in shapes]


def step_both(optimizers):
    """With equal gradients, but none for the third parameter in the first step."""
    lists = [optimizer.param_groups[0]["params"] for optimizer in optimizers]
    before = [[p.detach().clone() for p in parameters] for parameters in lists]
    for index, (ours, theirs) in enumerate(zip(*lists, strict=True)):
        skipped = index == 2 and not optimizers[0].state
        ours.grad = theirs.grad = None if skipped else torch.randn_like(ours)
    with forced_kernels(lists[0][0].device.type):
        assert [optimizer.step(lambda: 7) for optimizer in optimizers] == [7, 7]
    for ours, theirs, our_start, their_start in zip(*lists, *before, strict=True):
        change = theirs - their_start
        # Two orders of rounding in bfloat16, which the iteration magnifies.
        assert (ours - our_start - change).norm() <= 0.04 * change.norm()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lr": 0.02, "nesterov": False, "momentum": 0.5, "weight_decay": 3.0},
        {"lr": torch.tensor(0.01), "adjust_lr_fn": "match_rms_adamw", "eps": 100.0},
        {"ns_coefficients": CONVERGING, "ns_steps": 2, "adjust_lr_fn": "original"},
    ],
    ids=["defaults", "plain-momentum", "tensor-rate", "coefficients"],
)
def test_muon_matches_pytorch_and_trades_state_with_it(device, options):
    parameters = parameters_on(device)
    ours = wl.optim.Muon(parameters, **options)
    theirs = torch.optim.Muon(copy.deepcopy(parameters), **options)
    for _ in range(2):
        step_both([ours, theirs])
    our_state, their_state = copy.deepcopy([ours.state_dict(), theirs.state_dict()])
    assert our_state["param_groups"] == their_state["param_groups"]
    torch.testing.assert_close(our_state["state"], their_state["state"], rtol=0, atol=0)
    ours.load_state_dict(their_state)
    theirs.load_state_dict(our_state)
    step_both([ours, theirs])


def test_muon_changes_nothing_if_a_later_group_is_bad():
    good, vector = parameters_on("cpu")[0], torch.nn.Parameter(torch.ones(3))
    optimizer = wl.optim.Muon([good])
    optimizer.add_param_group({"params": [vector]})
    good.grad, vector.grad = torch.ones_like(good), torch.ones(3)
    before = good.detach().clone()
    with pytest.raises(ValueError, match=r"\[3\].*real matrix"):
        optimizer.step()
    assert torch.equal(good, before) and not optimizer.state
