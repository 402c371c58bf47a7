"""The six facts to know first.

Axes: B batch, T length, V vocabulary, E embedding width, L layers, P positions, H the GRU's hidden width.
`parts` is our code, or with `--mine`, yours.
"""

import math

import torch
from hypothesis import example

from . import parts
from .support.drawing import given
from .support.expect import assert_close, assert_equal
from .support.ledger import claim
from .support.observe import decoder_input_widths
from .support.strategies import gru_widths, head_counts, head_sizes, lengths, lm_sizes, random_floats, sizes

TUTORIAL = (1000, 16, 4, 3, 50)  # V, E, heads, L and P


@claim("model.logits-shape")
@given(dimensions=lm_sizes, B=sizes, T=lengths)
@example(dimensions=TUTORIAL, B=9, T=22).via("the decoder tutorial: [9, 22] -> [9, 22, 1000]")
def test_shapes_go_from_B_T_ids_to_B_T_V_logits(dimensions, B, T, device):
    """Each position ends with a score for every token that could come next."""
    V, E, heads, L, P = dimensions
    model = parts.DecoderLM(V, E, heads, L, P, 0.1).to(device)

    logits = model(torch.randint(V, (B, T)).to(device))

    assert list(logits.shape) == [B, T, V]


@claim("block.keeps-shape")
@given(heads=head_counts, D=head_sizes, B=sizes, T=lengths)
@example(heads=4, D=4, B=9, T=22).via("the decoder tutorial: [9, 22, 16]")
def test_between_them_each_token_is_a_vector_and_every_block_keeps_B_T_E(heads, D, B, T, device):
    """What comes out of one block fits the next, so any number of them can be stacked."""
    E = heads * D
    block = parts.Block(E, heads, 0.1).to(device)

    assert list(block(random_floats(B, T, E, device=device)).shape) == [B, T, E]


@claim("mask.upper-triangle")
@given(T=lengths)
@example(T=22).via("the decoder tutorial, where 231 cells are blocked")
@example(T=1)
def test_the_mask_is_minus_infinity_above_the_diagonal_and_zero_elsewhere(T):
    """Row i is added to query i's scores. Softmax turns minus infinity into a weight of 0, so the future is unseen."""
    mask = parts.causal_mask(T)

    assert_equal(mask, [[-math.inf if key > query else 0 for key in range(T)] for query in range(T)])
    assert mask.isinf().sum() == T * (T - 1) // 2


@claim("label.next-token")
@given(B=sizes, T=lengths)
@example(B=9, T=22).via("the decoder tutorial's printout")
def test_the_label_at_each_position_is_the_next_token(B, T):
    """Text is its own teacher: one row of T tokens holds T - 1 exercises, and the mask hides each one's solution."""
    ids = torch.randint(16, (B, T))

    labels = parts.next_token_labels(ids)

    assert_equal(labels, [[*row[1:], -100] for row in ids.tolist()])  # nothing follows the last, so it does not count
    assert labels.dtype == torch.int64


@claim("tie.same-parameter")
@given(dimensions=lm_sizes)
@example(dimensions=TUTORIAL).via("the decoder tutorial, where it saves 16,000 of 43,448 parameters")
def test_the_output_layer_and_the_token_table_are_one_tied_weight(dimensions):
    """Equal copies would drift apart at the first step. One parameter saves V * E numbers and learns from both ends."""
    V, E, heads, L, P = dimensions

    model = parts.DecoderLM(V, E, heads, L, P, 0.1)

    tables = [name for name, weight in model.named_parameters() if weight.numel() == V * E]
    assert len(tables) == 1, f"saw the tables {tables}, should be one parameter"


@claim("peek.gru-input", "peek.output-input")
@given(E=gru_widths, H=gru_widths)
@example(E=128, H=128).via("the peek tutorial: [32, 1, 256] twice")
def test_both_peek_inputs_are_256_wide_but_one_is_E_plus_H_and_the_other_H_plus_H(E, H):
    """The encoder's summary rides beside the embedding into the GRU, and beside the GRU's output into the last layer.

    With E = H = 128 the two sums look alike. Only unequal sizes tell them apart.
    """
    into_gru, into_output_layer = decoder_input_widths(parts.Seq2Seq(16, E, H), 16, E, H)

    assert_equal(into_gru, E + H, of="the width of the GRU's input, going by the weights")
    assert_equal(into_output_layer, H + H, of="the width of the output layer's input, going by the weights")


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
        token, sequence = parts.accuracy(torch.cat([predicted, tail], dim=1), torch.cat([labels, pads], dim=1), PAD)

        assert_close([token, sequence], [(B * T - 1) / (B * T), (B - 1) / B], within=1e-6)
