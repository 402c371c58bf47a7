"""Attention: how each position reads the ones before it.

Axes: B batch, H heads, T queries, S keys, D head size, E = H * D.
A test that takes `backend` runs on the written formula, torch's kernel, our tiled kernel, and the automatic choice.
`w(E, E)` is a weight of that shape: support/planting.py puts the same into a module, however that is written.
"""

import math

import torch
from hypothesis import example
from hypothesis import strategies as st

from minillm import causal_attention
from minillm.model.attention import SelfAttention
from minillm.model.backends import attention_backend

from . import parts
from .support.drawing import given
from .support.expect import assert_close, assert_equal, assert_weight_count
from .support.ledger import claim
from .support.oracles import future, torch_attention
from .support.planting import Planted, assert_computes, assert_learns_like
from .support.strategies import head_counts, head_sizes, random_floats, sizes

lengths = st.integers(2, 24)  # on both sides of the length at which "auto" changes kernel


def queries_keys_values(B, H, T, D, device, cached=0):
    return [random_floats(B, H, length, D, device=device) for length in (T, cached + T, cached + T)]


def attend(q, k, v, backend):
    with attention_backend(backend):
        return parts.attention(q, k, v)


def weights_used_by(backend, B, H, T, device):
    """Fused kernels never show their weights. But if value j is the j-th unit vector, the output is the weights."""
    q, k, _ = queries_keys_values(B, H, T, T, device)
    return attend(q, k, torch.eye(T, device=device).repeat(B, H, 1, 1), backend)


@claim("heads.split")
@given(B=sizes, T=sizes, H=sizes, D=sizes)
@example(B=9, T=22, H=4, D=4).via("the decoder tutorial's printout")
def test_each_head_gets_its_own_slice_of_every_token(B, T, H, D):
    """A bare reshape gives the same shape, but deals one token's features to several positions."""
    x = torch.arange(B * T * H * D).float().reshape(B, T, H * D).requires_grad_()

    heads = parts.split_heads(x, H)

    assert_equal(heads, torch.stack([x[:, :, h * D : (h + 1) * D] for h in range(H)], dim=1))
    assert heads.requires_grad, "saw a result that no gradient can pass through, should be a rearrangement of x"


@claim("heads.concat")
@given(B=sizes, T=sizes, H=sizes, D=sizes)
@example(B=9, T=22, H=4, D=4).via("the decoder tutorial's printout")
def test_merging_lays_the_heads_side_by_side_again(B, T, H, D):
    """Merged in the wrong order, later tokens land at earlier positions, and the model trains all the better for it."""
    heads = torch.arange(B * H * T * D).float().reshape(B, H, T, D).requires_grad_()

    merged = parts.merge_heads(heads)

    assert_equal(merged, torch.cat([heads[:, h] for h in range(H)], dim=-1))
    assert merged.requires_grad, "saw a result that no gradient can pass through, should be a rearrangement of x"


def attention_by_loop(q, k, v):
    """One query at a time, in float64. There is no mask: a query is only ever handed the keys up to its own."""
    q, k, v = q.cpu().double(), k.cpu().double(), v.cpu().double()
    T, S, D = q.size(2), k.size(2), q.size(3)
    rows = []
    for t in range(T):
        visible = S - T + t + 1
        scores = (q[:, :, t, None] * k[:, :, :visible]).sum(-1) / math.sqrt(D)
        rows.append((scores.softmax(-1)[..., None] * v[:, :, :visible]).sum(2))
    return torch.stack(rows, dim=2)


@claim("attn.formula")
@given(B=sizes, H=sizes, T=lengths, D=st.integers(1, 9))
@example(B=9, H=4, T=22, D=4).via("the decoder tutorial's printout")
@example(B=1, H=2, T=150, D=33).via("several tiles, none of them full")
@example(B=1, H=1, T=1, D=1)
def test_attention_is_softmax_of_q_k_over_root_D_times_v(B, H, T, D, backend, device):
    """A product of D terms grows like the root of D. Undivided, softmax would saturate and gradients would vanish."""
    q, k, v = queries_keys_values(B, H, T, D, device)

    assert_close(attend(q, k, v, backend), attention_by_loop(q, k, v), within=1e-5)


@claim("attn.rows-sum-to-one")
@given(B=sizes, H=sizes, T=lengths)
@example(B=9, H=4, T=22).via("the decoder tutorial's sizes")
def test_the_weights_of_each_query_are_a_probability_distribution(B, H, T, backend, device):
    """The output is an average of values. Even the first query has something to average: itself."""
    weights = weights_used_by(backend, B, H, T, device)

    assert_close(weights.sum(dim=-1), torch.ones(B, H, T))
    assert weights.min() >= 0


@claim("attn.future-weight-zero")
@given(B=sizes, H=sizes, T=lengths)
@example(B=9, H=4, T=22).via("the decoder tutorial's sizes")
def test_the_future_gets_a_weight_of_exactly_zero(B, H, T, backend, device):
    """Masking comes before the softmax. Zeroing a score instead would leave it a weight of exp(0)."""
    weights = weights_used_by(backend, B, H, T, device)

    assert_equal(weights.triu(diagonal=1), torch.zeros(B, H, T, T))


@claim("attn.equal-scores")
@given(T=lengths)
def test_a_query_of_zeros_gets_the_plain_mean_of_the_values_so_far(T, backend, device):
    """A score of 0 is a score like any other. Code that finds the masked places by looking for zeros hides it too."""
    q, k, v = queries_keys_values(1, 1, T, 2, device)

    assert_close(attend(0 * q, k, v, backend), v.cpu().cumsum(dim=2) / torch.arange(1, T + 1)[:, None])


@claim("attn.large-scores")
def test_scores_in_the_thousands_neither_overflow_nor_get_through_the_mask(backend, device):
    """exp(100) is already too large for float32, so softmax subtracts each row's largest score first."""
    q, k, v = (torch.tensor(x, device=device).view(1, 1, 2, 1) for x in ([200.0, 1.0], [-200.0, 200.0], [1.0, 2.0]))

    assert_close(
        attend(q, k, v, backend), v
    )  # the first query may see only its own key, and the second prefers its own


@claim("attn.huge-scores")
@given(T=lengths, size=st.sampled_from([1e3, 1e6, 1e12]))
@example(T=2, size=1e3)
def test_the_future_stays_hidden_however_large_the_scores(T, size, backend, device):
    """A mask of -10,000 is only a handicap, and training can learn scores that overcome it."""
    q, k, v = queries_keys_values(1, 2, T, 4, device)
    q, k = size * q.abs(), size * k.abs()
    k[:, :, 0] *= -1  # the first query loathes the only key that it may see

    assert_close(causal_attention(q, k, v, backend)[:, :, 0], v[:, :, 0])


@claim("attn.cached-keys")
@given(T=st.integers(1, 20), cached=sizes, D=sizes)
@example(T=1, cached=2, D=3).via("one new token")
@example(T=2, cached=2, D=3).via("several new tokens")
def test_with_more_keys_than_queries_the_queries_are_the_last_positions(T, cached, D, backend, device):
    """torch's `is_causal` takes them for the first, so after a cache a new token would see only the oldest key."""
    q, k, v = queries_keys_values(2, 3, T, D, device, cached)

    assert_close(causal_attention(q, k, v, backend), attention_by_loop(q, k, v), within=1e-5)


def assert_gradients_of_the_formula(inputs, backend):
    inputs, direction = [x.requires_grad_() for x in inputs], torch.randn(inputs[0].shape)
    attended = attend(*(x.clone() for x in inputs), backend)
    assert attended.requires_grad, "saw a result that no gradient can pass through, should depend on q, k and v"

    saw = torch.autograd.grad((attended.cpu() * direction).sum(), inputs, allow_unused=True, materialize_grads=True)
    should_be = torch.autograd.grad((attention_by_loop(*inputs) * direction).sum(), inputs)

    for name, *gradients in zip("qkv", saw, should_be, strict=True):
        assert_close(*gradients, of=f"the gradient of {name}")


@claim("attn.gradients")
@given(H=sizes, T=lengths, D=sizes)
@example(H=2, T=70, D=9).via("more than one tile")
def test_the_gradients_of_q_k_and_v_are_those_of_the_formula(H, T, D, backend, device):
    """The backward pass can be wrong while every output is right: a kernel has its own, and `detach` cuts it."""
    assert_gradients_of_the_formula(queries_keys_values(2, H, T, D, device), backend)


@claim("attn.cached-gradients")
@given(H=sizes, T=lengths, D=sizes, cached=st.integers(1, 2))
def test_so_are_the_gradients_when_there_are_more_keys_than_queries(H, T, D, cached, backend, device):
    """The mask's diagonal is then off centre, in the backward pass too."""
    assert_gradients_of_the_formula(queries_keys_values(2, H, T, D, device, cached), backend)


@claim("attn.heads-independent")
@given(H=sizes, T=lengths, cached=st.integers(0, 2))
def test_a_head_attends_the_same_alone_as_among_the_others(H, T, cached, device):
    """The batch and head axes only hold separate problems. Heads first meet in the output matrix."""
    q, k, v = queries_keys_values(2, H, T, 3, device, cached)

    for backend in ("formula", "torch", "auto"):  # the tiled kernel always takes four axes
        alone = causal_attention(q[:, 0], k[:, 0], v[:, 0], backend)

        assert_close(alone, attention_by_loop(q, k, v)[:, 0])


@claim("attn.half-precision")
@given(T=lengths, cached=st.integers(0, 2), dtype=st.sampled_from([torch.float16, torch.bfloat16]))
@example(T=2, cached=0, dtype=torch.float16)
def test_half_precision_loses_digits_and_nothing_else(T, cached, dtype, device):
    """float16 ends at 65,504, so a mask of -1e9 becomes infinite, and multiplying that by 0 gives NaN."""
    q, k, v = (x.to(dtype) for x in queries_keys_values(2, 3, T, 4, device, cached))

    for backend in ("formula", "torch", "auto"):  # the tiled kernel is float32 only
        attended = causal_attention(q, k, v, backend)

        assert attended.dtype == dtype
        assert_close(attended, attention_by_loop(q, k, v), within=0.05)


@claim("attn.projection-shapes")
@given(H=head_counts, D=head_sizes)
@example(H=4, D=4).via("the decoder tutorial: four matrices of [16, 16]")
def test_attention_has_four_square_matrices_and_no_bias(H, D):
    """More heads cost no more weights: they divide the same width among them."""
    E = H * D

    assert_weight_count(parts.SelfAttention(E, H), 4 * E * E)


def self_attention_by_formula(w, x, attention=attention_by_loop):
    query, key, value, output = (w(w.E, w.E) for _ in range(4))
    q, k, v = (torch.stack((x @ matrix.T).chunk(w.H, dim=-1), dim=1) for matrix in (query, key, value))
    return torch.cat(attention(q, k, v).unbind(dim=1), dim=-1) @ output.T


@claim("attn.pipeline")
@given(B=sizes, T=sizes, H=head_counts, D=head_sizes)
def test_self_attention_projects_splits_attends_merges_and_projects(B, T, H, D, device):
    """A token asks with its query, is found by its key, and hands over its value."""
    w, x = Planted(H * D, H), 2 * random_floats(B, T, H * D, device=device)

    assert_computes(parts.SelfAttention(H * D, H).to(device).eval(), self_attention_by_formula, w, x)


@claim("attn.learns")
def test_all_four_matrices_are_used_and_learn(device):
    """With the keys' matrix applied twice and the values' never, the shapes fit and the loss still falls."""
    w, x = Planted(E=10, H=2), random_floats(2, 3, 10, device=device)

    assert_learns_like(parts.SelfAttention(10, 2).to(device), self_attention_by_formula, w, x)


@claim("attn.heads-choose-apart")
def test_each_head_has_attention_weights_of_its_own(device):
    """Scaling two tokens shifts each head's choice between them. Heads that chose alike would move along one line."""
    layer, x = parts.SelfAttention(15, 3).to(device), random_floats(4, 1, 2, 15, device=device)
    for weight in layer.parameters():
        weight.detach().copy_(0.3 * torch.randn(weight.shape))
    scales = torch.linspace(0.3, 2, 6).view(6, 1, 1).to(device)

    outputs = (layer((scales * x).flatten(0, 1)).view(4, 6, 2, 15) / scales)[:, :, 1].cpu()

    directions = torch.linalg.matrix_rank(outputs - outputs.mean(dim=1, keepdim=True), atol=1e-4, rtol=0)
    assert_equal(directions.max(), 3, of="the number of heads that choose for themselves")


@claim("attn.torch-layer")
@given(B=sizes, T=lengths, H=sizes, D=sizes)
@example(B=9, T=22, H=4, D=4).via("the decoder tutorial's printout")
def test_self_attention_equals_torchs_own_layer_on_the_same_weights(B, T, H, D, backend, device):
    """It is a second opinion, from code that shares nothing with ours."""
    ours, x = SelfAttention(H * D, H).to(device), 2 * random_floats(B, T, H * D, device=device)

    with attention_backend(backend):
        saw = ours(x)

    assert_close(saw, torch_attention(ours, H)(x, x, x, attn_mask=future(x))[0])
