"""The ways in which two kinds of project string the drop-in's parts together."""

import itertools

import pytest
import torch

from harness.compare import assert_within_rule
from xformers import ops
from xformers.ops.fmha import attn_bias as biases


def attend_plainly(q, k, v, visible=None):
    scores = torch.einsum("...qhd,...khd->...hqk", q, k) / q.shape[-1] ** 0.5
    if visible is not None:
        scores = scores.masked_fill(~visible, -torch.inf)
    return torch.einsum("...hqk,...khd->...qhd", scores.softmax(-1), v)


def nested_block(crops, kept, weight, gain):
    """A vision transformer's block over crops of two sizes, for only the kept samples of each."""
    lengths = [x.shape[1] for x, rows in zip(crops, kept, strict=True) for _ in rows]
    bias = biases.BlockDiagonalMask.from_seqlens(lengths)
    bias._batch_sizes = [len(rows) for rows in kept]
    tokens = ops.index_select_cat([x.flatten(1) for x in crops], kept).view(1, -1, 128)
    q, k, v = ops.unbind((tokens @ weight).unflatten(2, (3, 2, 64)), 2)
    branches = bias.split(ops.memory_efficient_attention(q, k, v, attn_bias=bias).flatten(2))
    return [
        ops.scaled_index_add(x, rows, branch, scaling=gain, alpha=1.5)
        for x, rows, branch in zip(crops, kept, branches, strict=True)
    ]


def plain_block(crops, kept, weight, gain):
    def branch(x):
        return attend_plainly(*(x @ weight).unflatten(2, (3, 2, 64)).unbind(2)).flatten(2)

    pairs = zip(crops, kept, strict=True)
    return [x.index_add(0, rows, gain * branch(x[rows]), alpha=1.5) for x, rows in pairs]


def test_nested_crops_with_stochastic_depth(device):
    torch.manual_seed(0)
    given = torch.randn(3, 37, 128), torch.randn(5, 10, 128), torch.randn(128, 384) / 16
    given = [x.to(device, torch.bfloat16) for x in (*given, torch.rand(128))]
    kept = [torch.tensor(rows, device=device) for rows in ([2, 0], [4, 1, 3])]

    def train(block, dtype):
        *crops, weight, gain = leaves = [x.to(dtype).clone().requires_grad_() for x in given]
        crops = [x.clone() for x in crops]
        for _ in range(2):  # The second block changes the first one's results in place.
            crops = block(crops, kept, weight, gain)
        return *crops, *torch.autograd.grad(crops, leaves, [x.to(dtype) for x in given[:2]])

    runs = [(nested_block, torch.bfloat16), (plain_block, torch.float64)]
    results = itertools.starmap(train, [*runs, (plain_block, torch.bfloat16)])
    for number, found in enumerate(zip(*results, strict=True)):
        assert_within_rule(f"result {number}", *found)


def step_over_a_ring(step, sequences, window):
    """The bias, keys and values of a decoder whose cache is a ring of `window` rows a sequence."""
    lengths = [end - begin for begin, end in step]
    if max(lengths) == 1:
        ring = sequences.new_full((len(step), window, *sequences.shape[2:]), torch.nan)
        for slots, sequence, (_, end) in zip(ring, sequences, step, strict=True):
            for position in range(end):
                slots[position % window] = sequence[position]
        held = [min(end, window) for _, end in step]
        padded = biases.BlockDiagonalCausalWithOffsetPaddedKeysMask
        return padded.from_seqlens(q_seqlen=lengths, kv_padding=window, kv_seqlen=held), list(ring)
    rows = [
        x[max(begin - window, 0) : end] for x, (begin, end) in zip(sequences, step, strict=True)
    ]
    if step[0][0] == 0:
        return biases.BlockDiagonalCausalMask.from_seqlens(lengths).make_local_attention(
            window
        ), rows
    bias = biases.BlockDiagonalMask.from_seqlens(q_seqlen=lengths, kv_seqlen=list(map(len, rows)))
    return bias.make_local_attention_from_bottomright(window), rows


@pytest.mark.parametrize("window", [6, 64])
def test_chunked_prefill_and_decoding_over_a_sliding_window(window, device):
    torch.manual_seed(0)
    sequences = torch.randn(3, 20, 3, 2, 64).to(device, torch.bfloat16)  # q, k and v of each token.
    gap = torch.arange(20, device=device)[:, None] - torch.arange(20, device=device)
    visible = (gap >= 0) & (gap < window)
    truth, plain = (attend_plainly(*x.unbind(2), visible) for x in (sequences.double(), sequences))

    ends = [(0, 0, 0), (9, 9, 2), (18, 11, 3), (19, 12, 4), (20, 13, 5)]
    for before, after in itertools.pairwise(ends):
        step = list(zip(before, after, strict=True))

        def new(tensor, step=step):
            return torch.cat([x[slice(*span)] for x, span in zip(tensor, step, strict=True)])[None]

        bias, rows = step_over_a_ring(step, sequences, window)
        _, k, v = torch.cat(rows)[None].unbind(2)
        out = ops.memory_efficient_attention(new(sequences)[:, :, 0], k, v, bias)
        assert_within_rule(f"up to {after}", out, new(truth), new(plain))
