"""The six facts to know first.

Axes: B batch, T length, V vocabulary, E embedding width, H the GRU's hidden width.
"""

import math

import torch
from hypothesis import example

from minillm import LMConfig, Seq2SeqConfig
from minillm.data import next_token_labels
from minillm.metrics import score_predictions
from minillm.model.attention import causal_mask

from .support.drawing import given
from .support.expect import assert_close, assert_equal
from .support.ledger import claim
from .support.observe import count_parameters, inputs_of
from .support.strategies import fresh, lengths, lm_configs, random_ids, scrambled, seq2seq_configs, sizes


@claim("model.logits-shape")
@given(config=lm_configs(), B=sizes, T=lengths)
@example(config=LMConfig(), B=9, T=22).via("the decoder tutorial: [9, 22] -> [9, 22, 16] -> [9, 22, 1000]")
def test_shapes_go_from_B_T_through_B_T_E_to_B_T_V(config, B, T, device):
    """Each id becomes a vector, the blocks keep that shape, and each position ends with a score for every token."""
    model = fresh(config, device)
    into_blocks, into_head = inputs_of(model.blocks[0]), inputs_of(model.head)

    logits = model(random_ids(model, B, T))

    assert into_blocks[0].shape == (B, T, config.width)
    assert into_head[0].shape == (B, T, config.width)
    assert logits.shape == (B, T, config.vocab_size)


@claim("mask.upper-triangle")
@given(T=lengths)
@example(T=22).via("the decoder tutorial, where 231 cells are blocked")
@example(T=1)
def test_the_mask_is_minus_infinity_above_the_diagonal_and_zero_elsewhere(T):
    """Row i is added to query i's scores. Softmax turns minus infinity into a weight of 0, so the future is unseen."""
    mask = causal_mask(T)

    assert_equal(mask, [[-math.inf if key > query else 0 for key in range(T)] for query in range(T)])
    assert mask.isinf().sum() == T * (T - 1) // 2


@claim("label.next-token")
@given(B=sizes, T=lengths)
@example(B=9, T=22).via("the decoder tutorial's printout")
def test_the_label_at_each_position_is_the_next_token(B, T):
    """Text is its own teacher: one row of T tokens holds T - 1 exercises, and the mask hides each one's solution."""
    ids = torch.randint(1000, (B, T))

    labels = next_token_labels(ids)

    for t in range(T - 1):
        assert_equal(labels[:, t], ids[:, t + 1])


@claim("tie.same-parameter")
@given(config=lm_configs(norm="post", positions="learned"))
@example(config=LMConfig()).via("the decoder tutorial: 27,448 parameters, where untied would be 43,448")
def test_the_output_layer_and_the_token_table_are_one_tied_weight(config, device):
    """Equal copies would drift apart at the first step. One parameter saves V * E numbers and learns from both ends."""
    model = fresh(config, device)
    V, P, E, L = config.vocab_size, config.context, config.width, config.layers

    assert model.head.weight is model.token_embedding.weight, "saw two parameters, should be one"
    assert count_parameters(model) == V * E + P * E + L * (12 * E * E + 9 * E) + V


@claim("peek.gru-input", "peek.output-input")
@given(config=seq2seq_configs(peek=True), B=sizes)
@example(config=Seq2SeqConfig(), B=32).via("the peek tutorial: [32, 1, 256] twice")
def test_both_peek_inputs_are_256_wide_but_one_is_E_plus_H_and_the_other_H_plus_H(config, B, device):
    """The encoder's summary rides beside the embedding into the GRU, and beside the GRU's output into the last layer.

    With E = H = 128 the two sums look alike. Only unequal sizes tell them apart.
    """
    model = scrambled(config, device)
    E, H = config.width, config.hidden
    source, previous = random_ids(model, B, 7), random_ids(model, B, 1)
    summary = model.encoder(source)[0][:, -1:]
    into_gru, into_head = inputs_of(model.decoder.gru), inputs_of(model.decoder.head)

    model(source, previous)

    assert into_gru[0].shape == (B, 1, E + H)
    assert into_head[0].shape == (B, 1, H + H)
    assert_close(into_gru[0], torch.cat([model.decoder.embedding(previous), summary], dim=-1))
    assert_close(into_head[0][..., H:], summary)


@claim("metric.ignores-padding")
@given(B=sizes, T=sizes, padding=sizes)
@example(B=1, T=2, padding=2).via("the peek tutorial: 91 as [9, 1, PAD, PAD]")
def test_accuracy_ignores_padding(B, T, padding):
    """Padding is easy to predict. Were it counted, a wider layout alone would make a model look better."""
    PAD = 12
    labels = torch.randint(10, (B, T))
    predicted = labels.clone()
    predicted[0, 0] += 1  # the only mistake
    pads, digits = torch.full((B, padding), PAD), torch.randint(10, (B, padding))

    for tail in (pads, digits):
        score = score_predictions(torch.cat([predicted, tail], dim=1), torch.cat([labels, pads], dim=1), PAD)

        assert score.token_accuracy == (B * T - 1) / (B * T)
        assert score.sequence_accuracy == (B - 1) / B
