"""Whatever autograd hands the kernel's backward pass, the result is the formula's or an error, and never a crash."""

import pytest
import torch
from hypothesis import example, settings
from hypothesis import strategies as st
from torch.autograd import grad
from torch.autograd.functional import jacobian
from torch.autograd.graph import saved_tensors_hooks
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from minillm import causal_attention

from ..support.drawing import given
from ..test_04_attention import attention_by_loop

pytest.importorskip("numba")


def by_kernel(q, k, v):
    return causal_attention(q, k, v, "tiled")


def by_loop(q, k, v):
    return attention_by_loop(q, k, v).float()


# Each leaves another kind of tensor as the gradient of attention's output.
ENDINGS = {
    "lazy zeros": lambda out: out.sgn(),
    "one number, expanded": lambda out: out,
    "transposed": lambda out: out.mT.contiguous().square(),
    "lazily negated": lambda out: torch.complex(out.detach(), out).conj().mul(2j + 1).real,
    "through float64": lambda out: out.double().sin(),
    "a slice": lambda out: out[:, :, ::2, -1],
}


def once(function, inputs):
    return grad(function(*inputs).sum(), inputs)


def twice_over(function, inputs):
    total = function(*inputs).sum()
    grad(total, inputs, retain_graph=True)
    return grad(total, inputs)


def batched(function, inputs):
    return grad(function(*inputs).sum(), inputs, torch.arange(3.0), is_grads_batched=True)


def vectorized_jacobian(function, inputs):
    return jacobian(lambda *inputs: function(*inputs).flatten()[-3:], inputs, vectorize=True)


def second_derivative(function, inputs):
    first = grad(function(*inputs).sum(), inputs, create_graph=True)
    return grad(sum(x.sum() + (x * g).sum() for x, g in zip(inputs, first, strict=True)), inputs)


def checkpointed(function, inputs):
    return once(lambda *inputs: checkpoint(function, *inputs, use_reentrant=False), inputs)


def saved_with_gaps(function, inputs):
    with saved_tensors_hooks(lambda x: torch.stack([x.detach()] * 2, -1), lambda x: x[..., 0]):
        return once(function, inputs)


PATHS = [once, twice_over, batched, vectorized_jacobian, second_derivative, checkpointed, saved_with_gaps]
shapes = st.tuples(st.integers(1, 2), st.integers(1, 3), st.sampled_from([1, 9, 17, 33]), st.integers(1, 9))


@settings(max_examples=40)
@given(ending=st.sampled_from(sorted(ENDINGS)), path=st.sampled_from(PATHS), shape=shapes, seed=st.integers(0, 99))
@example(ending="lazy zeros", path=once, shape=(2, 4, 40, 16), seed=0)
@example(ending="lazily negated", path=once, shape=(1, 2, 9, 4), seed=0)
@example(ending="transposed", path=batched, shape=(1, 2, 9, 4), seed=0)
@example(ending="transposed", path=vectorized_jacobian, shape=(1, 2, 9, 4), seed=0)
@example(ending="transposed", path=second_derivative, shape=(1, 2, 9, 4), seed=0)
@example(ending="transposed", path=saved_with_gaps, shape=(1, 2, 9, 4), seed=0)
def test_unusual_paths_through_autograd_give_the_formulas_gradients(ending, path, shape, seed):
    inputs = tuple(x.requires_grad_() for x in torch.randn(3, *shape, generator=torch.Generator().manual_seed(seed)))

    saw = path(lambda *qkv: ENDINGS[ending](by_kernel(*qkv)), inputs)
    should_be = path(lambda *qkv: ENDINGS[ending](by_loop(*qkv)), inputs)

    assert_close(saw, should_be, atol=2e-4, rtol=2e-4)


def test_a_sparse_gradient_gives_what_the_dense_one_does():
    inputs = [torch.randn(1, 2, 9, 4, requires_grad=True) for _ in range(3)]
    direction = torch.randn(1, 2, 9, 4).relu()

    assert_close(grad(by_kernel(*inputs), inputs, direction.to_sparse()), grad(by_loop(*inputs), inputs, direction))


def set_data(change):
    return lambda x: setattr(x, "data", change(x.data))


CHANGES = {
    "cast to float16": set_data(torch.Tensor.half),
    "cast to float64": set_data(torch.Tensor.double),
    "cut short": set_data(lambda x: x[:, :, :3].clone()),
    "flattened": set_data(torch.flatten),
    "freed": lambda x: x.untyped_storage().resize_(0),
    "partly freed": lambda x: x.untyped_storage().resize_(64),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_tensor_that_is_changed_between_the_two_passes_is_an_error(change):
    for changed in range(3):
        inputs = [torch.randn(2, 4, 40, 16, requires_grad=True) for _ in range(3)]
        total = by_kernel(*inputs).sum()
        CHANGES[change](inputs[changed])

        with pytest.raises((RuntimeError, IndexError)):
            total.backward()


def test_a_lazily_negated_input_is_read_with_its_sign():
    q, k, v = torch.randn(3, 2, 4, 40, 1)
    negated = torch.complex(v, v).conj().imag

    assert_close(causal_attention(q, k, negated), by_loop(q, k, -v))
