"""The drop-in's SwiGLU, tiled_matmul and FusedLinear."""

import pytest
import torch
from torch.nn import functional

import xformers.ops as xops
from xformers.ops import swiglu_op
from xformers.triton import FusedLinear

OPS = [None, xops.SwiGLUEagerOp, xops.SwiGLUFusedOp, xops.SwiGLUPackedFusedOp]


@pytest.mark.parametrize("op", OPS, ids=str)
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("bias", [False, True])
def test_swiglu_by_every_op(op, packed, bias):
    torch.manual_seed(0)
    module = xops.SwiGLU(8, 6, 4, bias, _pack_weights=packed)
    module.op = op
    layers = ["w12", "w3"] if packed else ["w1", "w2", "w3"]
    kinds = ["weight", "bias"] if bias else ["weight"]
    assert list(module.state_dict()) == [f"{layer}.{kind}" for layer in layers for kind in kinds]

    def with_gradients(out):
        return out, torch.autograd.grad(out.square().sum(), [x, *module.parameters()])

    x = torch.randn(2, 3, 8, requires_grad=True)
    gate, up = module.w12(x).chunk(2, -1) if packed else (module.w1(x), module.w2(x))
    expected = with_gradients(module.w3(functional.silu(gate) * up))
    for out in (module(x), xops.swiglu(x, *module._ordered_params(), op=op)):
        torch.testing.assert_close(with_gradients(out), expected)


@pytest.mark.parametrize("packed", [False, True])
def test_the_dispatch_sees_packed_weights(packed):
    module = xops.SwiGLU(8, 6, _pack_weights=packed)
    dispatch = xops.SwiGLUOpDispatch.from_arguments(torch.ones(1, 8), *module._ordered_params())
    assert dispatch.op.PACKED_WEIGHTS == packed == xops.SwiGLUPackedFusedOp.supports(dispatch)
    assert isinstance(dispatch.op, xops.SwiGLUOp) and dispatch.op.supports(dispatch)


def test_swiglu_refuses_a_bad_shape():
    x, w = torch.ones(2, 4), torch.ones(3, 4)
    with pytest.raises(ValueError, match="w3 has shape"):
        xops.swiglu(x, w, None, w, None, w, None)
    with pytest.raises(ValueError, match="w12 has shape"):
        swiglu_op.swiglu_packed(x, w, None, w.T, None, op=xops.SwiGLUPackedFusedOp)


def test_tiled_matmul():
    a, b = torch.randn(4, 6), torch.randn(6, 5)
    [[out]] = xops.tiled_matmul([[a[:, :2], a[:, 2:]]], [[b[:2]], [b[2:]]])
    torch.testing.assert_close(out, a @ b)
    with pytest.raises(AssertionError, match=r"b\[0\]\[0\] has shape"):
        xops.tiled_matmul([[a]], [[a]])


def test_fused_linear_has_no_bias_by_default_and_means_the_tanh_form():
    layer, x = FusedLinear(8, 4, activation="gelu"), 3 * torch.randn(50, 8)
    assert list(layer.state_dict()) == ["weight"]
    torch.testing.assert_close(layer(x), functional.gelu(x @ layer.weight.T, approximate="tanh"))
