"""The int32 caches of split-K, against attention over what they stand for."""

import pytest
import torch

from harness.compare import assert_within_rule
from xformers.ops import fmha
from xformers.ops.fmha import _adapter, attn_bias
from xformers.ops.fmha.triton_splitk import FwOp, InputsFp8

ROWS, SIZE = (1, 96, 2, 1), 128
PADDED = attn_bias.BlockDiagonalCausalWithOffsetPaddedKeysMask
PAGED = attn_bias.PagedBlockDiagonalCausalWithOffsetPaddedKeysMask


def scales_and_words(groups):
    pairs = (torch.rand(*ROWS, groups, 2) * 0.2 - torch.tensor([0, 1.0])).half()
    scale, shift = pairs.double().repeat_interleave(SIZE // groups, -2).unbind(-1)
    return scale, shift, pairs.view(torch.int32)[..., 0]


def int4_cache(groups):
    """What it stands for, and its words."""
    scale, shift, head = scales_and_words(groups)
    codes = torch.randint(16, (*ROWS, SIZE))
    words = (codes.unflatten(-1, (-1, 8)) << 4 * torch.arange(8)).sum(-1).int()
    return codes * scale + shift, torch.cat([head, words], -1)


def fp8_cache():
    scale, shift, head = scales_and_words(1)
    codes = (4 * torch.randn(*ROWS, SIZE)).to(torch.float8_e4m3fn)
    return codes.double() * scale + shift, codes.view(torch.int32), head


def shared(x, device):
    return x.to(device).expand(*ROWS[:3], 4, -1)


def make_bias(paged, device):
    bias = PADDED.from_seqlens([1, 2, 1], 32, [5, 32, 17], device=device)
    table = torch.tensor([[4, 1], [0, 5], [3, 2]], dtype=torch.int32, device=device)
    return bias.make_paged(table, 16, PAGED) if paged else bias


def assert_right(out, q, k, v, bias):
    mask = bias.materialize((4, 96), torch.float64)

    def attend(dtype):
        q_, k_, v_ = (x.cpu().to(dtype).movedim(1, 3) for x in (q, k, v))
        return ((q_ @ k_.mT * SIZE**-0.5 + mask.to(dtype)).softmax(-1) @ v_).movedim(3, 1)

    assert_within_rule("out", out.cpu(), attend(torch.float64), attend(q.dtype))


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize("groups", [1, 8])
def test_int4(groups, paged, device):
    torch.manual_seed(0)
    (k, k_words), (v, v_words) = int4_cache(groups), int4_cache(groups)
    q, bias = torch.randn(1, 4, 2, 4, SIZE).bfloat16().to(device), make_bias(paged, device)
    inp = fmha.Inputs(q, shared(k_words, device), shared(v_words, device), bias)
    op = type("Grouped", (FwOp,), {"NUM_GROUPS": groups})
    out = fmha.memory_efficient_attention_forward(q, inp.key, inp.value, bias, op=op)
    assert_right(out, q, k, v, bias)
    view = _adapter._caches(inp, op)[0]
    assert view.scales.data_ptr() == view.codes.data_ptr() - 4 * groups == inp.key.data_ptr()


@pytest.mark.parametrize("paged", [False, True])
def test_fp8(paged, device):
    torch.manual_seed(0)
    (k, k_words, k_head), (v, v_words, v_head) = fp8_cache(), fp8_cache()
    q, bias = torch.randn(1, 4, 2, 4, SIZE).bfloat16().to(device), make_bias(paged, device)
    inp = InputsFp8(q, shared(k_words, device), shared(v_words, device), bias)
    with pytest.raises(ValueError, match="k_fp8_scale_shift is None"):
        FwOp.apply(inp, False)
    inp.k_fp8_scale_shift = shared(k_head, device)[..., 0].contiguous()
    inp.v_fp8_scale_shift = shared(v_head, device)[..., 0]
    assert_right(FwOp.apply(inp, False)[0], q, k, v, bias)
    assert _adapter._caches(inp, FwOp)[0].codes.data_ptr() == inp.key.data_ptr()
