"""The bias classes: what they let through, and their own methods."""

import copy
import math
import pickle

import pytest
import torch
from xformers_samples import (
    KEYS,
    PADDING,
    PAGE,
    QUERIES,
    SAMPLES,
    TABLE,
    assert_matches,
    operands,
    plain_attention,
)

from xformers import attn_bias_utils
from xformers.ops import fmha
from xformers.ops.fmha import attn_bias as biases

BIASED = [name for name in SAMPLES if name != "NoneType"]


def test_every_class_has_a_sample():
    names = {kind.__name__ for kind in fmha.flash.FwOp.SUPPORTED_ATTN_BIAS_TYPES}
    assert names - set(SAMPLES) == {"Tensor", "LowerTriangularMaskWithTensorBias"}


@pytest.mark.parametrize("name", SAMPLES)
def test_attention_sees_what_the_contract_says(name, device):
    torch.manual_seed(0)
    sample = SAMPLES[name]
    bias = sample.build(device)
    rows = (sum(sample.queries), sample.keys, sample.keys)
    inputs = operands(device, torch.float16, *[(sample.batch, n, 2, 64) for n in rows])
    poison = torch.zeros(sample.keys, 1, 1, dtype=torch.float16, device=device)
    poison[sample.unused_keys()] = math.nan
    assert_matches(
        lambda q, k, v: fmha.memory_efficient_attention(q, k + poison, v + poison, bias),
        lambda q, k, v: plain_attention(q, k, v, sample.visible())[0],
        inputs,
    )


@pytest.mark.parametrize("name", BIASED)
def test_materialize_survives_moving_and_copying(name, device):
    sample = SAMPLES[name]
    expected = sample.visible().float().log().expand(2, 3, -1, -1)
    bias = sample.build("cpu")
    for same in (bias, bias.to(device), copy.deepcopy(bias), pickle.loads(pickle.dumps(bias))):
        assert type(same) is type(bias)
        found = same.materialize(expected.shape, dtype=torch.bfloat16, device=device)
        assert torch.equal(found, expected.to(device, torch.bfloat16))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["BlockDiagonalMask", "PagedBlockDiagonalGappyKeysMask"])
def test_a_bias_on_another_device_is_moved(name):
    sample = SAMPLES[name]
    q, k = operands("cuda", torch.float16, (1, sum(QUERIES), 2, 64), (1, sample.keys, 2, 64))
    outs = [fmha.memory_efficient_attention(q, k, k, sample.build(on)) for on in ("cpu", "cuda")]
    assert torch.equal(*outs)


def test_the_tensors_are_the_truth(device):
    kind = biases.BlockDiagonalCausalWithOffsetPaddedKeysMask
    q, k = operands(device, torch.float16, (1, 3, 2, 64), (1, 200, 2, 64))
    stale = kind.from_seqlens([1, 2], 100, [2, 2], device=device)
    table = torch.arange(4, dtype=torch.int32, device=device).view(2, 2)
    paged = stale.make_paged(table, 50, biases.PagedBlockDiagonalCausalWithOffsetPaddedKeysMask)
    stale.k_seqinfo.seqlen.copy_(torch.tensor([100, 77]))
    stale.q_seqinfo.seqstart[1] = 2
    visible = torch.zeros(3, 200, dtype=torch.bool)
    visible[0, :99] = visible[1, :100] = visible[2, 100:177] = True
    for bias in (stale, paged):
        assert_matches(
            lambda q, k, bias=bias: fmha.memory_efficient_attention(q, k, k, bias),
            lambda q, k: plain_attention(q, k, k, visible)[0],
            [q, k],
        )
        assert torch.equal(bias.materialize((3, 200)) == 0, visible)


@pytest.mark.gpu
def test_a_captured_graph_follows_new_lengths():
    kind = biases.BlockDiagonalCausalWithOffsetPaddedKeysMask
    q, k = operands("cuda", torch.float16, (1, 2, 2, 64), (1, 600, 2, 64))
    bias = kind.from_seqlens([1, 1], 300, [2, 2])
    expected = fmha.memory_efficient_attention(q, k, k, kind.from_seqlens([1, 1], 300, [300, 77]))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = fmha.memory_efficient_attention(q, k, k, bias)
    bias.k_seqinfo.from_seqlens_padded_inplace([300, 77])
    graph.replay()
    assert torch.equal(out, expected)


def test_lengths_change_in_place():
    packed = biases._SeqLenInfo.from_seqlens([1, 2], device="cpu")
    padded = biases._PaddedSeqLenInfo.from_seqlens_padded([1, 2], 8, device="cpu")
    tensors = packed.seqstart, padded.seqlen
    packed.from_seqlens_inplace([5, 0])
    padded.from_seqlens_padded_inplace([8, 3])
    assert [x.tolist() for x in tensors] == [[0, 5, 5], [8, 3]]
    assert (list(packed.intervals()), packed.max_seqlen) == ([(0, 5), (5, 5)], 5)
    assert (list(padded.intervals()), padded.min_seqlen) == ([(0, 8), (8, 11)], 3)
    with pytest.raises(ValueError, match="1 lengths for 2"):
        packed.from_seqlens_inplace([5])
    with pytest.raises(AssertionError, match="padding of 8"):
        padded.from_seqlens_padded_inplace([9, 3])
    assert [x.tolist() for x in tensors] == [[0, 5, 5], [8, 3]]


def test_gappy_keys_become_paged():
    starts = [45, PADDING, 2 * PADDING + 20, 3 * PADDING + 95, 4 * PADDING]
    gappy = biases.BlockDiagonalGappyKeysMask.from_seqlens(QUERIES, starts, KEYS)
    kind = biases.PagedBlockDiagonalGappyKeysMask
    table = torch.tensor(TABLE, dtype=torch.int32)
    expected = SAMPLES[kind.__name__].visible()
    assert torch.equal(
        gappy.make_paged(table, PAGE, PADDING, kind).materialize(expected.shape) == 0, expected
    )
    with pytest.raises(ValueError, match="divisible"):
        gappy.make_paged(table, PAGE, PADDING + 1, kind)


def test_tensor_lists_pack_and_split():
    queries = operands("cpu", torch.float32, (2, 3, 1, 4), (1, 0, 1, 4), (3, 5, 1, 4))
    keys = operands("cpu", torch.float32, (2, 7, 1, 4), (1, 2, 1, 4), (3, 5, 1, 4))
    bias, q, k, v = biases.BlockDiagonalCausalMask.from_tensor_lists_qkv(queries, keys, keys)
    assert type(bias) is biases.BlockDiagonalCausalMask
    assert bias.q_seqinfo.seqstart.tolist() == [0, 3, 6, 6, 11, 16, 21]
    found = [*bias.split_queries(q), *bias.split_kv(k), *bias.make_causal().split_kv(v)]
    assert all(torch.equal(a, b) for a, b in zip(found, queries + keys + keys, strict=True))
    bias, q = biases.BlockDiagonalMask.from_tensor_list(queries)
    bias._batch_sizes = [1, 1, 1, 3]
    assert [x.shape[:2] for x in bias.split(q)] == [(1, 3), (1, 3), (1, 0), (3, 5)]


def packed(*lengths):
    return biases.BlockDiagonalMask.from_seqlens(*lengths)


@pytest.mark.parametrize(
    ("error", "build"),
    [
        (ValueError, lambda: biases.LocalAttentionFromBottomRightMask(-1, 0)),
        (ValueError, lambda: biases.LowerTriangularFromBottomRightLocalAttentionMask(0)),
        (ValueError, lambda: packed([2, -1])),
        (AssertionError, lambda: packed([2], [1, 1])),
        (ValueError, lambda: packed([2]).make_local_attention(0)),
        (RuntimeError, lambda: packed([5], [2]).make_local_attention(3)),
        (ValueError, lambda: packed([3], [2]).make_causal_from_bottomright()),
        (ValueError, lambda: packed([3], [2]).materialize((3, 3))),
        (ValueError, lambda: packed([3]).split(torch.ones(1, 4, 8))),
        (AssertionError, lambda: biases.BlockDiagonalPaddedKeysMask.from_seqlens([1], 4, [5])),
        (ValueError, lambda: biases.BlockDiagonalGappyKeysMask.from_seqlens([1], [0], [5])),
    ],
)
def test_impossible_biases_are_refused(error, build):
    with pytest.raises(error):
        build()


@pytest.mark.parametrize("name", BIASED)
def test_created_biases_repeat_and_leave_no_row_empty(name):
    kind = getattr(biases, name)
    arguments = (kind, 3, 2, 1, 10, 16, "cpu", torch.float32, False, "BMHK")
    first, second = (attn_bias_utils.create_attn_bias(*arguments, page_size=8) for _ in range(2))
    shape = (30, 48) if isinstance(first, biases.VARLEN_BIASES) else (10, 16)
    assert type(first) is kind
    assert torch.equal(first.materialize(shape), second.materialize(shape))
    q, k = operands("cpu", torch.float32, *[(1, n, 2, 8) for n in shape])
    expected = attn_bias_utils.ref_attention(q, k, k, first)
    torch.testing.assert_close(fmha.memory_efficient_attention(q, k, k, first), expected)


def test_a_packed_cache_keeps_only_the_pages_in_use():
    (cache,) = operands("cpu", torch.float32, (3, 10, 1, 2))
    table, k, v = attn_bias_utils.pack_kv_cache(cache, -cache, [5, 0, 10], 4)
    assert table.tolist() == [[0, 1, 0], [0, 0, 0], [2, 3, 4]]
    assert k.shape == (1, 20, 1, 2)
    assert torch.equal(k[0, :5], cache[0, :5])
    assert torch.equal(v[0, 8:18], -cache[2])
