"""The GRU encoder, and the decoder that peeks.

Axes: B batch, S source length, G decoding steps, E embedding width, H hidden width, L layers, V vocabulary.
"""

from dataclasses import replace

import torch
from hypothesis import example, given

from minillm import Seq2SeqConfig

from .expect import assert_close, assert_differs, assert_equal, refused
from .ledger import claim
from .observe import count_parameters, inputs_of
from .oracles import gru_by_loop
from .strategies import fresh, lengths, random_ids, scrambled, seq2seq_configs, sizes


@claim("encoder.shapes")
@given(config=seq2seq_configs(), B=sizes, S=lengths)
@example(config=Seq2SeqConfig(), B=32, S=10).via("the peek tutorial: [32, 10, 128] and [1, 32, 128]")
def test_the_encoder_gives_an_output_for_each_step_and_a_final_state_for_each_layer(config, B, S, device):
    """`batch_first` moves the batch axis of the outputs, but never that of the state."""
    model = scrambled(config, device)
    encoder, source = model.encoder, random_ids(model, B, S)
    blank = torch.zeros(config.layers, B, config.hidden, device=device)

    outputs, state = encoder(source)

    assert (outputs.shape, state.shape) == ((B, S, config.hidden), (config.layers, B, config.hidden))
    assert_close(outputs, gru_by_loop(encoder.gru, encoder.embedding.weight[source], blank)[0])


@claim("peek.context")
@given(config=seq2seq_configs(peek=True), B=sizes, S=lengths)
@example(config=Seq2SeqConfig(), B=32, S=10).via("the peek tutorial's sizes")
def test_the_summary_is_the_encoders_last_output_which_is_its_top_layers_final_state(config, B, S, device):
    """It is the only output that has read the whole question."""
    model = scrambled(config, device)
    source, into_head = random_ids(model, B, S), inputs_of(model.decoder.head)
    outputs, state = model.encoder(source)

    model(source, random_ids(model, B, 1))

    assert_close(outputs[:, -1], state[-1])
    assert_close(into_head[0][:, 0, config.hidden :], state[-1])


@claim("peek.only-last-step")
@given(config=seq2seq_configs(peek=True), S=lengths)
def test_the_decoder_is_handed_all_the_encoders_outputs_but_reads_only_the_last(config, S, device):
    """The whole question must still fit through one vector. Reading the other outputs too would be attention."""
    model = scrambled(config, device)
    previous = random_ids(model, 2, 3)
    outputs, state = model.encoder(random_ids(model, 2, S))
    blanked = torch.cat([torch.zeros_like(outputs[:, :-1]), outputs[:, -1:]], dim=1)

    assert_equal(model.decoder(previous, state, blanked)[0], model.decoder(previous, state, outputs)[0])


@claim("peek.initial-state")
@given(config=seq2seq_configs(), B=sizes, G=sizes)
@example(config=Seq2SeqConfig(), B=32, G=4).via("the peek tutorial's sizes")
@example(config=Seq2SeqConfig(peek=False, layers=2), B=2, G=4).via("as many rows as layers, so a swap would run")
def test_the_decoder_starts_from_the_encoders_final_state_in_every_layer(config, B, G, device):
    """For the plain decoder this is the only link to the question, and every step overwrites some of it."""
    model = scrambled(config, device)
    decoder, source, previous = model.decoder, random_ids(model, B, 7), random_ids(model, B, G)
    _, state = model.encoder(source)

    def with_summary(x):
        return torch.cat([x, state[-1, :, None].expand(B, G, -1)], dim=-1) if config.peek else x

    outputs, _ = gru_by_loop(decoder.gru, with_summary(decoder.embedding.weight[previous]), state)

    assert_close(model(source, previous), with_summary(outputs) @ decoder.head.weight.T + decoder.head.bias)


@claim("peek.every-step")
@given(config=seq2seq_configs(peek=True), G=lengths)
@example(config=Seq2SeqConfig(), G=4).via("the peek tutorial's sizes")
def test_the_same_summary_is_shown_again_at_every_step(config, G, device):
    """That is the whole idea: the state no longer has to carry the question as well as the answer so far."""
    model = scrambled(config, device)
    outputs, state = model.encoder(random_ids(model, 2, 7))
    into_gru, into_head = inputs_of(model.decoder.gru), inputs_of(model.decoder.head)

    model.decoder(random_ids(model, 2, G), state, outputs)

    for step in range(G):
        assert_equal(into_gru[0][:, step, config.width :], outputs[:, -1])
        assert_equal(into_head[0][:, step, config.hidden :], outputs[:, -1])


@claim("peek.only-two-changes")
@given(config=seq2seq_configs(peek=True))
@example(config=Seq2SeqConfig()).via("the peek tutorial: 51,200 more weights")
def test_peeking_widens_two_matrices_of_the_decoder_and_changes_nothing_else(config, device):
    """So a comparison with the plain decoder is also a comparison with a smaller model."""
    peeking, plain = fresh(config, device), fresh(replace(config, peek=False), device)
    H, V = config.hidden, config.vocab_size

    widened = [name for name, weight in peeking.named_parameters() if weight.shape != plain.get_parameter(name).shape]

    assert widened == ["decoder.gru.weight_ih_l0", "decoder.head.weight"]
    assert count_parameters(peeking) - count_parameters(plain) == 3 * H * H + V * H


@claim("decoder.forward-shapes")
@given(config=seq2seq_configs(), B=sizes, G=lengths)
@example(config=Seq2SeqConfig(), B=32, G=4).via("the peek tutorial: [32, 4, 16] and [1, 32, 128]")
def test_the_decoder_gives_scores_for_each_step_and_a_state_to_carry_on_from(config, B, G, device):
    """Stopping after any step and resuming from the state changes nothing, so no step can have seen a later one."""
    model = scrambled(config, device)
    previous = random_ids(model, B, G)
    encoded, start = model.encoder(random_ids(model, B, 7))

    logits, end = model.decoder(previous, start, encoded)
    first, middle = model.decoder(previous[:, :1], start, encoded)
    rest, _ = model.decoder(previous[:, 1:], middle, encoded)

    assert (logits.shape, end.shape) == ((B, G, config.vocab_size), (config.layers, B, config.hidden))
    assert_close(torch.cat([first, rest], dim=1), logits)


@claim("seq.separate-tables")
@given(config=seq2seq_configs())
def test_the_encoder_and_the_decoder_each_learn_their_own_token_table(config, device):
    """Unlike the language model, nothing here is tied: a digit being read and a digit just written differ."""
    model = scrambled(config, device).train()

    model(random_ids(model, 2, 7), random_ids(model, 2, 4)).square().sum().backward()

    assert_differs(model.encoder.embedding.weight, model.decoder.embedding.weight)
    assert [name for name, weight in model.named_parameters() if weight.grad is None or not weight.grad.any()] == []


@claim("seq.rows-independent")
@given(config=seq2seq_configs())
def test_a_question_gives_the_same_logits_alone_as_in_a_batch(config, device):
    """A GRU that is not told `batch_first` runs down the batch instead of along the question."""
    model = scrambled(config, device)
    source, previous = random_ids(model, 3, 3), random_ids(model, 3, 3)

    alone = [model(source[row, None], previous[row, None]) for row in range(3)]

    assert_close(torch.cat(alone), model(source, previous))


@claim("seq.limits")
def test_impossible_sizes_and_unknown_ids_are_refused_by_name(device):
    """torch would fail later, in words about its own internals, or fill the memory first."""
    for name in ("vocab_size", "width", "hidden", "layers", "source_length", "target_length"):
        with refused(f"{name} must be a whole number from 1 to"):
            Seq2SeqConfig(**{name: 0})
    with refused("vocab_size 4 leaves no room beside the four special tokens"):
        Seq2SeqConfig(vocab_size=4)
    with refused("parameters must be a whole number from 1 to 500,000,000"):
        Seq2SeqConfig(hidden=5000, layers=2)

    model = fresh(Seq2SeqConfig(vocab_size=5), device)
    known, unknown = torch.tensor([[[4]], [[5]]], device=device)
    for source, previous in [(unknown, known), (known, unknown)]:
        with refused("id 5 is outside a vocabulary of 5"):
            model(source, previous)
