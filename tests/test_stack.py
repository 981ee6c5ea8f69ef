"""wl.unbind, wl.stack_or_none and wl.get_stack_strides."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import warploom as wl


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    order=st.permutations(range(3)),
    split=st.integers(-3, 2),
    join=st.integers(-3, 2),
    start=st.integers(0, 1),
    step=st.integers(1, 2),
)
def test_views_stack_as_in_pytorch_but_in_place(order, split, join, start, step):
    x = torch.randn(4, 5, 6).permute(order).requires_grad_()
    views = wl.unbind(x, split)[start::step]
    stacked = wl.stack_or_none(views, join)
    expected = torch.stack(x.unbind(split)[start::step], join)
    assert torch.equal(stacked, expected)
    assert stacked.data_ptr() == views[0].data_ptr()
    assert wl.get_stack_strides(views, join) == stacked.stride()
    grad = torch.randn_like(expected)
    assert torch.equal(*[torch.autograd.grad(y, x, grad)[0] for y in (stacked, expected)])


def test_other_tensors_do_not_stack():
    x = torch.zeros(4, 3, 3)
    for tensors in [
        [],
        [x[0]],
        [x[0], x[0]],
        [x[1], x[0]],
        [x[0], x[1], x[3]],
        [x[0], x.clone()[1]],
        [x[0], x[1].T],
        [x[0], x[1, :2]],
        [x[0], x[1].view(torch.int32)],
    ]:
        assert wl.stack_or_none(tensors, 0) is None
    with pytest.raises(IndexError, match="dim is 3"):
        wl.get_stack_strides([x[0], x[1]], 3)


def test_stacked_gradients_pass_through_uncopied():
    x, grad = torch.randn(2, 3, 4, requires_grad=True), torch.randn(2, 3, 4)
    (found,) = torch.autograd.grad(wl.unbind(x, 1), x, grad.unbind(1))
    assert found.data_ptr() == grad.data_ptr()
    assert torch.equal(found, grad)


def test_unbind_differentiates_twice_transforms_and_compiles():
    def product(x):
        a, b = wl.unbind(x, 1)
        return a * b.sin()

    x = torch.randn(3, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(product, x)
    expected = torch.autograd.functional.jacobian(product, x)
    torch.testing.assert_close(torch.func.jacrev(product)(x), expected)
    compiled = torch.compile(product, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(torch.autograd.functional.jacobian(compiled, x), expected)
