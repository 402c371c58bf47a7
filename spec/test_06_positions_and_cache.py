"""Rotary positions and the KV cache: two things that real models add to the tutorial's.

Axes: B batch, H heads, T length, D head size, E width.
"""

import math
from dataclasses import replace

import torch
from hypothesis import example
from hypothesis import strategies as st

from minillm import LMConfig, generate
from minillm.model.attention import rotate
from minillm.model.backends import attention_backend

from .support.drawing import given
from .support.expect import assert_close, assert_differs, assert_equal, refused
from .support.ledger import claim
from .support.observe import count_parameters, inputs_of
from .support.strategies import fresh, lengths, lm_configs, random_floats, random_ids, scrambled, sizes
from .test_04_attention import attention_by_loop

head_sizes = st.sampled_from([2, 4, 6, 8])


def rotated_by_loop(x, start=0):
    """Each pair of features is a point in a plane, turned with the schoolbook rotation matrix."""
    T, D = x.shape[-2:]
    x, turned = x.cpu().double(), torch.empty(x.shape, dtype=torch.float64)
    for t in range(T):
        for i in range(0, D, 2):
            angle = (start + t) / 1000 ** (i / D)
            cos, sin = math.cos(angle), math.sin(angle)
            turned[..., t, i : i + 2] = x[..., t, i : i + 2] @ x.new_tensor([[cos, sin], [-sin, cos]])
    return turned


@claim("rotary.formula")
@given(T=sizes, D=head_sizes, start=st.integers(0, 60), dtype=st.sampled_from([torch.float32, torch.bfloat16]))
@example(T=3, D=6, start=1000, dtype=torch.bfloat16).via("bfloat16 cannot count beyond 256")
def test_rotation_turns_each_pair_of_features_by_an_angle_proportional_to_the_position(T, D, start, dtype, device):
    """The pairs are the hands of a clock: fast ones tell neighbours apart, slow ones near from far."""
    x = random_floats(2, 3, T, D, device=device).to(dtype)

    turned = rotate(x, start)

    assert turned.dtype == dtype
    assert_close(turned, rotated_by_loop(x, start), within=1e-4 if dtype == torch.float32 else 1e-2)
    assert_close(rotate(x[0].cpu().double()), rotated_by_loop(x[0]), within=1e-12)


@claim("rotary.relative")
@given(T=lengths, D=head_sizes, shift=st.integers(1, 40))
def test_rotary_scores_depend_on_how_far_apart_two_tokens_are_and_not_on_where(T, D, shift, device):
    """So "look two tokens back" is learned once. With a table of positions it is learned anew at each."""
    q, k = random_floats(2, 1, 1, T, D, device=device)

    scores = rotate(q) @ rotate(k).mT

    assert_close(rotate(q, shift) @ rotate(k, shift).mT, scores)
    assert_differs(rotate(q, shift) @ rotate(k).mT, scores)


@claim("rotary.queries-and-keys")
@given(config=lm_configs(positions="rotary"), T=lengths)
def test_a_rotary_model_turns_queries_and_keys_but_not_values(config, T, device):
    """Position decides where to look. What is then read is the same wherever it stood."""
    attention = scrambled(config, device).blocks[0].attention
    x = random_floats(2, T, config.width, device=device)
    q, k, v = (
        torch.stack(linear(x).chunk(config.heads, dim=-1), dim=1)
        for linear in (attention.query, attention.key, attention.value)
    )

    attended = attention_by_loop(rotated_by_loop(q), rotated_by_loop(k), v).to(x)

    assert_close(attention(x), attention.output(torch.cat(attended.unbind(1), dim=-1)))


@claim("rotary.no-table")
@given(config=lm_configs(positions="rotary"))
def test_a_rotary_model_has_no_table_of_positions_and_needs_an_even_head_size(config, device):
    """With no table there are no rows to leave untrained."""
    model, with_table = fresh(config, device), fresh(replace(config, positions="learned"), device)
    ids, seen = random_ids(model, 2, 3), inputs_of(model.blocks[0])

    model(ids)

    assert_equal(seen[0], model.token_embedding.weight[ids])
    assert count_parameters(with_table) - count_parameters(model) == config.context * config.width
    with refused("rotary positions need an even head size, not 3"):
        replace(config, width=3 * config.heads)


@claim("cache.any-chunking")
@given(config=lm_configs(layers=2, context=16), chunks=st.lists(st.integers(1, 4), min_size=2, max_size=4))
@example(config=LMConfig(), chunks=[2, 2, 1, 9]).via("several tokens after a cache")
@example(config=LMConfig(norm="pre", positions="rotary"), chunks=[1, 1, 1, 1])
def test_reading_through_a_cache_in_any_chunks_equals_one_pass(config, chunks, backend, device):
    """The past cannot see the future, so its keys and values never change and need computing only once."""
    model = scrambled(config, device)
    ids, cache = random_ids(model, 2, sum(chunks)), model.new_cache()

    with torch.no_grad(), attention_backend(backend):
        pieces = [model(chunk, cache) for chunk in ids.split(chunks, dim=1)]

    assert_close(torch.cat(pieces, dim=1), model(ids))


@claim("cache.gradients")
def test_gradients_flow_back_through_a_cache(device):
    """A cache that writes into its buffer in place would spoil what the backward pass has saved."""
    model = scrambled(LMConfig(vocab_size=7), device)
    ids, cache, table = random_ids(model, 2, 4), model.new_cache(), model.token_embedding.weight

    pieces = torch.cat([model(chunk, cache) for chunk in ids.split(1, dim=1)], dim=1)

    assert_close(*(torch.autograd.grad(logits.square().mean(), table)[0] for logits in (pieces, model(ids))))


@claim("cache.reads-once")
def test_generation_reads_each_token_once_until_the_context_is_full(device):
    """Without a cache, the text would be right and its cost quadratic. Past the context, each window is read whole."""
    model = scrambled(LMConfig(context=6), device)
    seen = inputs_of(model.token_embedding)

    generate(model, random_ids(model, 1, 3), 6)

    assert [ids.size(1) for ids in seen] == [3, 1, 1, 1, 6, 6]
