"""Rings built on xFormers give each block of keys the output and LSE of all keys."""

import torch

from harness import oracle
from harness.run import assert_right
from xformers.ops import fmha


def test_a_block_s_backward_takes_the_merged_result(device):
    torch.manual_seed(0)
    q, k, v, grad = torch.randn(4, 1, 24, 2, 64).to(device, torch.bfloat16)
    out, lse = fmha.memory_efficient_attention_forward_requires_grad(q, k, v)
    halves = zip(k.chunk(2, 1), v.chunk(2, 1), strict=True)
    parts = [fmha.memory_efficient_attention_backward(grad, out, lse, q, *x) for x in halves]
    dq, dk, dv = zip(*parts, strict=True)
    results = {"dq": dq[0] + dq[1], "dk": torch.cat(dk, 1), "dv": torch.cat(dv, 1)}
    assert_right(results, oracle.Inputs(q, k, v, grad))
