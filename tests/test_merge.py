"""wl.merge_attention, against float64 maths."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import warploom as wl
from harness.compare import assert_within_rule

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def plain_merge(outs, lses):
    """Outputs are weighted and added in their own dtype."""
    scores = torch.stack(lses)
    is_empty = scores == -math.inf
    all_empty = is_empty.all(0)
    scores = scores.masked_fill(all_empty, 0)
    weights = scores.softmax(0).masked_fill(is_empty, 0).mT[..., None]
    values = torch.stack(outs).masked_fill(is_empty.mT[..., None], 0)
    lse = (scores - scores.log_softmax(0)).gather(0, scores.argmax(0, keepdim=True))[0]
    return (values * weights.to(values.dtype)).sum(0), lse.masked_fill(all_empty, -math.inf)


def results(merge, outs, lses, grads):
    outs, lses = ([x.detach().requires_grad_() for x in xs] for xs in (outs, lses))
    merged = merge(outs, lses)
    grads = [grad.to(x.dtype) for grad, x in zip(grads, merged, strict=True)]
    return (*merged, *torch.autograd.grad(merged, outs + lses, grads))


def check(outs, lses, merge=wl.merge_attention):
    grads = [torch.randn_like(outs[0]), torch.randn_like(lses[0])]
    ours = results(merge, outs, lses, grads)
    truth = results(plain_merge, [x.double() for x in outs], [x.double() for x in lses], grads)
    plain = results(plain_merge, outs, lses, grads)
    for index, each in enumerate(zip(ours, truth, plain, strict=True)):
        assert each[0].dtype == each[2].dtype
        assert_within_rule(f"result {index}", *each)


def parts(count, shape, dtype, device, empty=0.0):
    """Empty rows hold NaN, which must not be read."""
    batch, queries, heads, _ = shape
    outs = torch.randn(count, *shape, device=device).to(dtype)
    lses = 3 * torch.randn(count, batch, heads, queries, device=device)
    is_empty = torch.rand_like(lses) < empty
    outs.masked_fill_(is_empty.mT[..., None], math.nan)
    return list(outs), list(lses.masked_fill_(is_empty, -math.inf))


@pytest.fixture(autouse=True)
def _seeded_and_poisoned():
    torch.manual_seed(0)
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)  # New tensors start as NaN.
    yield
    torch.use_deterministic_algorithms(before)


LAYOUTS = {
    "contiguous": lambda x: x,
    "heads first": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "every other": lambda x: torch.stack([x, x * math.nan], -1)[..., 0],
    "offset": lambda x: torch.nn.functional.pad(x, (1, 7), value=math.nan)[..., 1:-7],
}


@pytest.mark.parametrize("name", ["native", "fallback"])
def test_random_merges(device, name):
    @settings(max_examples=40, deadline=None, derandomize=True)
    @given(
        count=st.sampled_from([1, 2, 3, 8, 9, 16, 17, 40]),
        rows=st.tuples(st.integers(1, 3), st.sampled_from([1, 5, 33, 130]), st.integers(1, 3)),
        width=st.sampled_from([1, 7, 8, 63, 64, 65, 72, 128, 200]),
        dtype=st.sampled_from(DTYPES),
        layout=st.sampled_from(list(LAYOUTS)),
        empty=st.sampled_from([0.0, 0.6]),
    )
    def each(count, rows, width, dtype, layout, empty):
        outs, lses = parts(count, (*rows, width), dtype, device, empty)
        outs[-1], lses[-1] = LAYOUTS[layout](outs[-1]), LAYOUTS[layout](lses[-1])
        check(outs, lses)

    if name == "fallback":
        with wl.use_backend(name):
            each()
    else:
        each()


def test_parts_of_mixed_dtypes_merge_in_the_widest(device):
    outs, lses = parts(3, (2, 9, 3, 16), torch.bfloat16, device)
    check([outs[0], outs[1].float(), outs[2].half()], lses)


def test_lowest_float_lses_share_the_weight(device):
    outs, lses = parts(3, (1, 4, 2, 8), torch.float32, device)
    check(outs, [torch.full_like(lse, torch.finfo(torch.float32).min) for lse in lses])


def test_nan_stays_in_its_row(device):
    outs, lses = parts(2, (1, 4, 1, 8), torch.float32, device)
    outs[0][0, 1, 0, 3] = lses[1][0, 0, 2] = math.nan
    out, lse = wl.merge_attention(outs, lses)
    assert out.isnan().sum(-1).flatten().tolist() == [0, 1, 8, 0]
    assert lse.isnan().flatten().tolist() == [False, False, True, False]


@pytest.mark.parametrize("shape", [(0, 3, 2, 8), (2, 0, 2, 8), (2, 3, 0, 8), (2, 3, 2, 0)])
def test_empty_tensors(device, shape):
    check(*parts(2, shape, torch.float16, device))


def attention_in(dtype, q, k, v, visible):
    scores = torch.einsum("bqhd,bkhd->bhqk", q.to(dtype), k.to(dtype)) * q.shape[-1] ** -0.5
    is_empty = ~visible.any(-1, keepdim=True)
    scores = scores.masked_fill(~visible & ~is_empty, -math.inf)
    weights = scores.softmax(-1).masked_fill(is_empty, 0)
    lse = scores.logsumexp(-1).masked_fill(is_empty[..., 0], -math.inf)
    return torch.einsum("bhqk,bkhd->bqhd", weights, v.to(dtype)), lse


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("join", [list, torch.stack], ids=["lists", "stacked"])
def test_merging_empty_parts_equals_one_call(device, dtype, join):
    q, k, v = (torch.randn(2, n, 2, 64, device=device, dtype=dtype) for n in (16, 90, 90))
    inputs = [x.requires_grad_() for x in (q, k, v)]
    # Row r sees part p if bit p of r is set, so every mixture of empty parts occurs.
    rows, part_of_key = torch.arange(16, device=device), torch.arange(90, device=device) // 30
    visible = (rows[:, None] >> part_of_key & 1).bool()
    pieces = zip(k.split(30, 1), v.split(30, 1), visible.split(30, 1), strict=True)
    partial = [wl.attention(q, k, v, bias=bias, return_lse=True) for k, v, bias in pieces]
    grad = torch.randn_like(q)

    def with_gradients(out, lse):
        return out, lse, *torch.autograd.grad(out, inputs, grad.to(out.dtype))

    ours = with_gradients(*wl.merge_attention(*map(join, zip(*partial, strict=True))))
    truth = with_gradients(*attention_in(torch.float64, q, k, v, visible))
    plain = with_gradients(*attention_in(dtype, q, k, v, visible))
    for name, *each in zip(["out", "lse", "dq", "dk", "dv"], ours, truth, plain, strict=True):
        assert_within_rule(name, *each)
    assert not ours[0][:, 0].any()
    assert (ours[1][:, :, 0] == -math.inf).all()


def test_many_merges_one_by_one(device):
    def one_by_one(outs, lses):
        out, lse = outs[0], lses[0]
        for part in zip(outs[1:], lses[1:], strict=True):
            out, lse = wl.merge_attention([out, part[0]], [lse, part[1]])
        return out, lse

    outs, lses = parts(128, (1, 9, 2, 64), torch.float32, device)
    truth = plain_merge([x.double() for x in outs], [x.double() for x in lses])
    for each in zip(one_by_one(outs, lses), truth, plain_merge(outs, lses), strict=True):
        assert_within_rule("merged", *each)


@pytest.mark.filterwarnings("ignore:.*plain PyTorch")
def test_gradient_of_a_sum_and_of_float64(device):
    outs, lses = parts(2, (1, 3, 2, 4), torch.float32, device)
    inputs = [torch.stack(x).double().requires_grad_() for x in (outs, lses)]
    narrow = [x.detach().float().requires_grad_() for x in inputs]
    with wl.use_backend("fallback"):
        assert torch.autograd.gradcheck(wl.merge_attention, inputs)
        wl.merge_attention(*inputs)[0].sum().backward()
    wl.merge_attention(*narrow)[0].sum().backward()
    for ours, truth in zip(narrow, inputs, strict=True):
        torch.testing.assert_close(ours.grad, truth.grad.float())


def test_opcheck_and_compile(device):
    outs, lses = parts(2, (2, 5, 3, 8), torch.float32, device)
    outs[1] = LAYOUTS["heads first"](outs[1])
    torch.library.opcheck(
        torch.ops.warploom.merge_attention_backward, (outs[0], lses[0], outs, lses)
    )
    check(outs, lses, torch.compile(wl.merge_attention, fullgraph=True, backend="aot_eager"))
    outs, lses = ([x.clone().requires_grad_() for x in xs] for xs in (outs, lses))
    torch.library.opcheck(torch.ops.warploom.merge_attention, (outs, lses, torch.float32))


def test_double_backward_raises():
    outs, lses = parts(2, (1, 3, 2, 4), torch.float32, "cpu")
    lses[0] = lses[0].clone().requires_grad_()
    (grad,) = torch.autograd.grad(
        wl.merge_attention(outs, lses)[0].sum(), lses[0], create_graph=True
    )
    with pytest.raises(RuntimeError, match="double backward"):
        grad.sum().backward()


@pytest.mark.gpu
def test_a_long_table_replays_in_a_cuda_graph():
    outs, lses = parts(40, (1, 9, 2, 64), torch.bfloat16, "cuda")
    wl.merge_attention(outs, lses)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, _ = wl.merge_attention(outs, lses)
    lses[33].fill_(100)
    graph.replay()
    assert torch.equal(out, outs[33])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda outs, lses: ([], []), "at least one part"),
        (lambda outs, lses: (outs, lses[:1]), "2 outs and 1 lses"),
        (lambda outs, lses: ([outs[0], outs[1][:, :2]], lses), r"out \[1, 2, 2, 4\]"),
        (lambda outs, lses: (outs, [lse.mT for lse in lses]), r"lse \[1, 3, 2\]"),
        (lambda outs, lses: (outs, [lse.half() for lse in lses]), "float32"),
        (lambda outs, lses: ([out.int() for out in outs], lses), "floating"),
        (lambda outs, lses: (outs, [lse.to("meta") for lse in lses]), "needs to be on cpu"),
    ],
)
def test_bad_input_is_named(spoil, message):
    with pytest.raises(ValueError, match=message):
        wl.merge_attention(*spoil(*parts(2, (1, 3, 2, 4), torch.float32, "cpu")))
