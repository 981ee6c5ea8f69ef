"""The drop-in's row-wise and index ops."""

import enum
import math

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import xformers.ops
import xformers.triton
from xformers.ops.rmsnorm import rms_norm, rms_norm_add
from xformers.triton.dropout import FusedDropoutBias, dropout
from xformers.triton.layer_norm import FusedLayerNorm, layer_norm
from xformers.triton.softmax import log_softmax, softmax


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(2, 5, 8)


def test_rms_norm(x):
    weight, total = torch.randn(8), x.clone()
    assert_close(rms_norm(x, weight, 0.5), x * (x.square().mean(-1, True) + 0.5).rsqrt() * weight)
    assert_close(rms_norm_add(total, x, None), rms_norm(2 * x, None))
    module = xformers.ops.RMSNorm(8)
    assert_close(module.state_dict(), {"weight": torch.ones(8)})
    assert_close(module.increment_and_forward_(total, x), module(3 * x))
    assert_close(total, 3 * x)
    assert xformers.ops.RMSNorm(8, include_weight=False).weight is None


def test_index_ops(x):
    index, source, scaling = torch.tensor([1]), torch.randn(1, 5, 8), torch.randn(8)
    expected = x.index_add(0, index, source * scaling, alpha=2)
    assert xformers.ops.scaled_index_add(x, index, source, scaling, 2) is x
    assert_close(x, expected)
    assert torch.equal(xformers.ops.index_select_cat(x.unbind(), [index] * 2), x[:, 1].flatten())


def test_softmax(x):
    mask = torch.randn(5, 8)
    hidden = torch.full((5, 8), -math.inf).triu(1)
    assert_close(softmax(x, mask, True), (x + mask + hidden).softmax(-1))
    assert_close(log_softmax(x), x.log_softmax(-1))
    assert xformers.triton.softmax is softmax


def test_layer_norm(x):
    module = FusedLayerNorm(8)
    assert list(module.state_dict()) == ["weight", "bias"]
    assert_close(module(x * 1e-3), functional.layer_norm(x * 1e-3, [8], eps=1e-6))
    assert_close(layer_norm(x), FusedLayerNorm(8, affine=False)(x))


def test_dropout(x):
    bias, gelu = torch.randn(8), enum.Enum("Activation", {"GeLU": "gelu"}).GeLU
    assert_close(dropout(x, 0, bias, gelu), functional.gelu(x + bias, approximate="tanh"))
    assert not dropout(x, 1).any()
    module = FusedDropoutBias(0.5, 8, "relu")
    assert [name for name, _ in module.named_parameters()] == ["bias"]
    module.load_state_dict({})
    assert torch.equal(module.eval()(x), x.relu())
    with pytest.raises(AssertionError, match="below 1"):
        FusedDropoutBias(1, None)
