"""Decoding: making a model write.

Axes: B batch, T prompt length, V vocabulary.
A test that takes `backend` runs on the model itself and, under "auto" and "tiled", on the fast replay of its `forward`.
"""

import torch
from hypothesis import example
from hypothesis import strategies as st

from minillm import LMConfig, Seq2SeqConfig, Tokenizer, answer, generate
from minillm.data import encode_questions
from minillm.model.backends import attention_backend

from . import parts
from .support.drawing import given
from .support.expect import assert_close, assert_equal
from .support.ledger import claim
from .support.strategies import lm_configs, random_ids, scrambled, sizes, sum_lists
from .test_07_seq2seq import answers_by_loop

SMALL = LMConfig(vocab_size=7, layers=2, context=4)


def kept(weights, temperature=1.0, top_k=None, top_p=None):
    """The probabilities of one row, whose tokens start with these odds."""
    logits = torch.tensor([weights]).log()
    return parts.next_token_probabilities(logits, temperature, top_k, top_p).squeeze(0)


def greedy_by_loop(model, ids, steps):
    """No cache: the whole window is read again for every token."""
    for _ in range(steps):
        logits = model(ids[:, -model.config.context :])
        ids = torch.cat([ids, logits[:, -1:].argmax(-1)], dim=1)
    return ids


@claim("generate.greedy", "generate.length-and-prefix")
@given(config=lm_configs(context=10), B=sizes, T=sizes, new=st.integers(0, 5))
@example(config=LMConfig(), B=1, T=5, new=45).via("the decoder tutorial: 5 + 45 = 50")
@example(config=LMConfig(), B=8, T=3, new=5)
def test_greedy_generation_keeps_the_prompt_and_appends_each_best_token(config, B, T, new, backend, device):
    """Only the last position's logits are used: the others predict tokens that are already there."""
    model = scrambled(config, device)
    prompt = random_ids(model, B, T)
    should_be = greedy_by_loop(model, prompt, new)

    with attention_backend(backend):
        text = parts.generate(model, prompt, new, config.context)

    assert_equal(text, should_be)
    assert text.dtype == torch.int64


@claim("generate.sliding-window")
@given(config=lm_configs(context=4), B=st.integers(1, 8), T=st.integers(1, 6), new=st.integers(1, 6))
@example(config=LMConfig(context=4), B=8, T=3, new=6)
@example(config=LMConfig(context=2), B=32, T=6, new=6)
def test_past_the_context_each_token_comes_from_the_last_window_read_afresh(config, B, T, new, backend, device):
    """The model has no further positions. Nor would it do to trim a cache: the rest was computed at other ones."""
    model = scrambled(config, device)
    prompt = random_ids(model, B, T)
    should_be = greedy_by_loop(model, prompt, new)

    with attention_backend(backend):
        assert_equal(parts.generate(model, prompt, new, config.context), should_be)


@claim("generate.inference-mode")
def test_generation_runs_without_dropout(device):
    """Dropout would make greedy text random."""
    model, modes = scrambled(SMALL, device).train(), []
    model.blocks[0].register_forward_hook(lambda block, *_: modes.append(block.training))

    parts.generate(model, random_ids(model, 1, 2), 4, SMALL.context)

    assert modes and not any(modes), "saw the model run in training mode, should be in evaluation mode"


@claim("generate.no-gradients")
def test_generation_records_no_gradients(device):
    """They would keep every step's activations in memory."""
    model, seen = scrambled(SMALL, device), set()
    model.blocks[0].register_forward_hook(lambda *_: seen.add(torch.is_grad_enabled()))

    generate(model, random_ids(model, 1, 2), 4)

    assert seen == {False}


@claim("sample.temperature")
@given(weights=st.lists(st.floats(0.01, 1), min_size=2, max_size=6), temperature=st.floats(0.2, 5))
@example(weights=[0.25, 0.75], temperature=0.5)
@example(weights=[100.0, 99.0], temperature=0.02).via("exp(230) is too large for float32")
def test_temperature_raises_each_probability_to_the_power_one_over_it(weights, temperature):
    """Below 1 the likely tokens gain, above 1 the unlikely ones, and the order never changes."""
    powers = [weight ** (1 / temperature) for weight in weights]

    assert_close(kept(weights, temperature), [power / sum(powers) for power in powers])


@claim("sample.top-k")
@given(weights=st.permutations([0.1, 0.2, 0.3, 0.4, 0.5]), k=sizes)
@example(weights=[0.2, 0.5, 0.1, 0.4, 0.3], k=2)
def test_top_k_shares_all_the_probability_among_the_k_likeliest_tokens(weights, k):
    """Thousands of unlikely tokens add up to a likely accident. Cutting the tail prevents it."""
    best = [weight if weight in sorted(weights)[-k:] else 0 for weight in weights]

    assert_close(kept(weights, top_k=k), [weight / sum(best) for weight in best])


@claim("sample.top-p")
def test_top_p_keeps_the_fewest_likeliest_tokens_that_reach_p():
    """The token that crosses the line is kept. Otherwise a small p would keep none at all."""
    assert_close(kept([0.3, 0.1, 0.6], top_p=1e-8), [0, 0, 1])
    assert_close(kept([0.3, 0.1, 0.6], top_p=0.7), [1 / 3, 0, 2 / 3])
    assert_close(kept([0.3, 0.1, 0.6], top_p=1.0), [0.3, 0.1, 0.6])


def sampled_by_loop(logits, temperature, top_k, top_p):
    odds = (logits.double() / temperature).softmax(dim=-1).tolist()
    best, chosen = sorted(odds, reverse=True)[:top_k], []
    while len(chosen) < len(best) and sum(chosen) < (top_p or 1) * sum(best):
        chosen.append(best[len(chosen)])
    return [chance / sum(chosen) if chance in chosen else 0 for chance in odds]


@claim("sample.in-order")
@given(B=sizes, temperature=st.sampled_from([1.0, 0.5, 3.0]), k=st.none() | sizes, p=st.sampled_from([None, 0.6, 0.9]))
@example(B=30, temperature=3.0, k=4, p=0.6)
@example(B=30, temperature=0.5, k=None, p=0.9)
def test_temperature_comes_first_then_k_then_p_in_each_row_alone(B, temperature, k, p):
    """So p is a share of what top-k has left, at the temperature that is asked for."""
    logits = 2 * torch.randn(B, 6)

    saw = parts.next_token_probabilities(logits, temperature, k, p)

    assert_close(saw, [sampled_by_loop(row, temperature, k, p) for row in logits])


@claim("sample.edges")
def test_a_share_that_is_reached_exactly_is_enough_and_ties_go_to_the_lower_id():
    """Either choice would do, so long as it is always the same. A k beyond the vocabulary keeps it all."""
    assert_close(kept([1.0] * 64, top_p=0.5), [1 / 32] * 32 + [0] * 32)
    assert_close(kept([0.3, 0.1, 0.6], top_k=7), [0.3, 0.1, 0.6])


@claim("sample.greedy-limit")
@given(config=lm_configs())
def test_a_tiny_temperature_a_top_k_of_one_and_a_tiny_top_p_all_mean_greedy(config, device):
    """Dividing the logits by a tiny temperature overflows, unless the largest is subtracted first."""
    model = scrambled(config, device)
    prompt = random_ids(model, 3, 2)
    greedy = greedy_by_loop(model, prompt, 2)

    assert_close(parts.next_token_probabilities(torch.tensor([[10.0, 0.0]]).half(), 1e-308, None, None), [[1, 0]])
    assert_equal(generate(model, prompt, 2, temperature=1e-30), greedy)
    assert_equal(generate(model, prompt, 2, temperature=1.0, top_k=1), greedy)
    assert_equal(generate(model, prompt, 2, temperature=1.0, top_p=1e-8), greedy)


@claim("sample.frequencies")
def test_sampling_draws_each_token_as_often_as_the_model_believes_in_it(device):
    """Each row draws for itself, so many copies of one prompt show the whole distribution."""
    model = scrambled(SMALL, device)
    prompt = random_ids(model, 1, 2)

    drawn = generate(model, prompt.expand(5000, 2), 1, temperature=0.7, top_p=1.0)[:, -1]

    assert_close(drawn.bincount(minlength=7) / 5000, (model(prompt)[0, -1] / 0.7).softmax(dim=-1), within=0.03)


@claim("seq.generate-text")
@given(pairs=sum_lists, backwards=st.booleans())
@example(pairs=[(f"{a}+1", str(a + 1)) for a in range(300)], backwards=True).via("more than one batch")
def test_answering_gives_one_string_a_question_in_reading_order_without_special_tokens(pairs, backwards, device):
    """The questions are laid out as in training, and an answer taught last digit first is turned round again."""
    model, tokenizer = scrambled(Seq2SeqConfig(width=5, hidden=6, reverse_target=backwards), device), Tokenizer()
    questions = [question for question, _ in pairs]
    written = answers_by_loop(model, encode_questions(questions, tokenizer, model.config).to(device))

    answers = answer(model, tokenizer, questions)

    assert answers == [tokenizer.decode(row)[:: -1 if backwards else 1] for row in written]
