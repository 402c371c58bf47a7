"""The GRU encoder, and the decoder that peeks.

Axes: B batch, S source length, G decoding steps, E embedding width, H hidden width, L layers, V vocabulary.
`w(V, E)` is a weight of that shape: support/planting.py puts the same into a module, however that is written.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from hypothesis import example

from minillm import Seq2SeqConfig
from minillm.model.decoding import free_run

from . import parts
from .support.drawing import given
from .support.expect import assert_close, assert_equal
from .support.ledger import claim
from .support.observe import count_parameters, inputs_of
from .support.planting import Planted, assert_computes, assert_learns_like
from .support.strategies import fresh, gru_widths, lengths, random_ids, scrambled, seq2seq_configs, sizes


def gru_step(x, state, weights, sign=1):
    """The GRU's equations. In some books the middle gate says how much to replace, which is a change of sign."""
    input_weight, state_weight, input_bias, state_bias = weights
    x_reset, x_keep, x_new = F.linear(x, input_weight, input_bias).chunk(3, -1)
    h_reset, h_keep, h_new = F.linear(state, state_weight, state_bias).chunk(3, -1)
    reset, keep = (x_reset + h_reset).sigmoid(), (sign * (x_keep + h_keep)).sigmoid()
    return keep * state + (1 - keep) * (x_new + reset * h_new).tanh()


def gru_by_loop(gru, inputs, state):
    """A step and a layer at a time: (B, T, *) and (L, B, H) -> (B, T, H) and (L, B, H)."""
    state, outputs = list(state), []
    for x in inputs.unbind(1):
        for layer, weights in enumerate(gru.all_weights):
            x = state[layer] = gru_step(x, state[layer], weights)
        outputs.append(x)
    return torch.stack(outputs, 1), torch.stack(state)


def planted_step(w, x, state, side):
    return gru_step(x, state, (w(3 * w.H, x.size(-1)), w(3 * w.H, w.H), None, None), w.gate_signs[side])


def peek_by_formula(w, source, previous):
    state, logits = torch.zeros(len(source), w.H, dtype=torch.float64), []
    for x in w(w.V, w.E)[source].unbind(1):
        state = planted_step(w, x, state, side=0)
    summary = state
    for x in w(w.V, w.E)[previous].unbind(1):
        state = planted_step(w, torch.cat([x, summary], -1), state, side=1)
        logits.append(torch.cat([state, summary], -1) @ w(w.V, 2 * w.H).T + w(w.V))
    return torch.stack(logits, 1)


@claim("peek.initial-state", "peek.every-step")
@given(E=gru_widths, H=gru_widths, B=sizes, S=sizes, G=sizes)
def test_the_decoder_starts_from_the_summary_and_peeks_at_it_twice_in_every_step(E, H, B, S, G, device):
    """That is the whole idea: the state no longer has to carry the question as well as the answer so far."""
    w, inputs = Planted(E, H, V=16, recurrent=True), [torch.randint(16, (B, T)).to(device) for T in (S, G)]

    assert_computes(parts.Seq2Seq(16, E, H).to(device).eval(), peek_by_formula, w, *inputs)


@claim("seq.separate-tables")
def test_the_encoder_and_the_decoder_each_learn_their_own_token_table_and_gru(device):
    """Unlike the language model, nothing here is tied. The encoder learns only through the summary."""
    w, inputs = Planted(E=5, H=10, V=16, recurrent=True), [torch.randperm(16).view(4, 4).to(device) for _ in range(2)]

    assert_learns_like(parts.Seq2Seq(16, 5, 10).to(device), peek_by_formula, w, *inputs)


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


@claim("seq.every-layer")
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


@claim("peek.summary-last")
@given(config=seq2seq_configs(peek=True), G=lengths)
@example(config=Seq2SeqConfig(), G=4).via("the peek tutorial's sizes")
def test_in_both_of_our_inputs_the_summary_comes_last(config, G, device):
    """Either order learns as well, but a saved model knows only its own. This is the tutorial's."""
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


@claim("seq.rows-independent")
@given(config=seq2seq_configs())
def test_a_question_gives_the_same_logits_alone_as_in_a_batch(config, device):
    """A GRU that is not told `batch_first` runs down the batch instead of along the question."""
    model = scrambled(config, device)
    source, previous = random_ids(model, 3, 3), random_ids(model, 3, 3)

    alone = [model(source[row, None], previous[row, None]) for row in range(3)]

    assert_close(torch.cat(alone), model(source, previous))


def answers_by_loop(model, source):
    """Running free, by the equations above: each step is fed the best token of the step before, until it is PAD."""
    config, encoder, decoder = model.config, model.encoder, model.decoder
    blank = torch.zeros(config.layers, len(source), config.hidden, device=source.device)
    outputs, state = gru_by_loop(encoder.gru, encoder.embedding.weight[source], blank)
    summary = outputs[:, -1:] if config.peek else outputs[:, -1:, :0]
    written = torch.full_like(source[:, :1], config.bos_id)
    for _ in range(config.target_length):
        previous = written[:, -1:]
        output, state = gru_by_loop(decoder.gru, torch.cat([decoder.embedding.weight[previous], summary], -1), state)
        best = decoder.head(torch.cat([output, summary], -1)).argmax(-1)
        written = torch.cat([written, torch.where(previous == config.pad_id, previous, best)], dim=1)
    return written[:, 1:]


@claim("seq.greedy-feedback", "seq.fixed-steps")
@given(config=seq2seq_configs(), B=sizes, S=sizes)
@example(config=Seq2SeqConfig(), B=32, S=10).via("the peek tutorial's sizes")
def test_running_free_the_decoder_is_fed_its_own_best_token_for_a_fixed_number_of_steps(config, B, S, device):
    """Nobody supplies the true token now, so one mistake can spoil every step after it."""
    model = scrambled(config, device)
    model.decoder.head.bias.detach()[config.pad_id] = -100  # never stops early
    source = random_ids(model, B, S)

    written = free_run(model, source)

    assert written.shape == (B, config.target_length)
    assert_equal(written, answers_by_loop(model, source))


@claim("seq.rows-stop-separately")
@given(config=seq2seq_configs(vocab_size=5, target_length=6))
def test_each_answer_in_a_batch_ends_at_its_own_first_pad(config, device):
    """One row's end must neither cut the others short nor be followed by more digits."""
    model = scrambled(config, device)
    source = random_ids(model, 6, 3)

    written = free_run(model, source)

    assert_equal(written, answers_by_loop(model, source))
