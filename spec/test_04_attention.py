"""Attention: how each position reads the ones before it.

Axes: B batch, H heads, T queries, S keys, D head size, E = H * D.
A test that takes `backend` runs on the written formula, torch's kernel, our tiled kernel, and the automatic choice.
"""

import math

import torch
from hypothesis import example
from hypothesis import strategies as st

from minillm import causal_attention
from minillm.model.attention import SelfAttention, merge_heads, split_heads
from minillm.model.backends import attention_backend

from .support.drawing import given
from .support.expect import assert_close, assert_equal
from .support.ledger import claim
from .support.observe import count_parameters
from .support.oracles import future, torch_attention
from .support.strategies import random_floats, sizes

lengths = st.integers(2, 24)  # on both sides of the length at which "auto" changes kernel


def queries_keys_values(B, H, T, D, device, cached=0):
    return [random_floats(B, H, length, D, device=device) for length in (T, cached + T, cached + T)]


def weights_used_by(backend, B, H, T, device):
    """Fused kernels never show their weights. But if value j is the j-th unit vector, the output is the weights."""
    q, k, _ = queries_keys_values(B, H, T, T, device)
    return causal_attention(q, k, torch.eye(T, device=device).expand(B, H, T, T), backend)


@claim("heads.split")
@given(B=sizes, T=sizes, H=sizes, D=sizes)
@example(B=9, T=22, H=4, D=4).via("the decoder tutorial's printout")
def test_each_head_gets_its_own_slice_of_every_token(B, T, H, D):
    """A bare reshape gives the same shape, but deals one token's features to several positions."""
    x = torch.arange(B * T * H * D).reshape(B, T, H * D)

    heads = split_heads(x, H)

    for h in range(H):
        assert_equal(heads[:, h], x[:, :, h * D : (h + 1) * D])


@claim("heads.concat")
@given(B=sizes, T=sizes, H=sizes, D=sizes)
@example(B=9, T=22, H=4, D=4).via("the decoder tutorial's printout")
def test_merging_lays_the_heads_side_by_side_again(B, T, H, D):
    """Merged in the wrong order, later tokens land at earlier positions, and the model trains all the better for it."""
    heads = torch.arange(B * H * T * D).reshape(B, H, T, D)

    merged = merge_heads(heads)

    assert_equal(merged, torch.cat([heads[:, h] for h in range(H)], dim=-1))
    assert_equal(split_heads(merged, H), heads)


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

    assert_close(causal_attention(q, k, v, backend), attention_by_loop(q, k, v), within=1e-5)


@claim("attn.rows-sum-to-one")
@given(B=sizes, H=sizes, T=lengths)
@example(B=9, H=4, T=22).via("the decoder tutorial's sizes")
def test_each_querys_weights_are_a_probability_distribution(B, H, T, backend, device):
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


@claim("attn.gradients")
@given(H=sizes, T=lengths, D=sizes, cached=st.integers(0, 2))
@example(H=2, T=70, D=9, cached=0).via("more than one tile")
def test_the_gradients_of_q_k_and_v_are_those_of_the_formula(H, T, D, cached, backend, device):
    """A fused kernel has its own backward pass, which can be wrong while every output is right."""
    inputs = [x.requires_grad_() for x in queries_keys_values(2, H, T, D, device, cached)]
    direction = random_floats(2, H, T, D, device=device)

    saw = torch.autograd.grad((causal_attention(*inputs, backend) * direction).sum(), inputs)
    should_be = torch.autograd.grad((attention_by_loop(*inputs) * direction.cpu()).sum(), inputs)

    assert_close(torch.cat(saw, dim=2), torch.cat(should_be, dim=2))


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
@given(H=sizes, D=sizes)
@example(H=4, D=4).via("the decoder tutorial: four matrices of [16, 16]")
def test_attention_has_four_square_matrices_and_no_bias(H, D):
    """More heads cost no more weights: they divide the same width among them."""
    E = H * D

    attention = SelfAttention(E, H)

    assert [weight.shape for weight in attention.parameters()] == [(E, E)] * 4
    assert count_parameters(attention) == 4 * E * E


@claim("attn.pipeline")
@given(B=sizes, T=lengths, H=sizes, D=sizes)
@example(B=9, T=22, H=4, D=4).via("the decoder tutorial's printout")
def test_self_attention_projects_splits_attends_merges_and_projects(B, T, H, D, backend, device):
    """Given the same weights, torch's own layer gives the same numbers."""
    ours, x = SelfAttention(H * D, H).to(device), 2 * random_floats(B, T, H * D, device=device)

    with attention_backend(backend):
        saw = ours(x)

    assert_close(saw, torch_attention(ours, H)(x, x, x, attn_mask=future(x))[0])
