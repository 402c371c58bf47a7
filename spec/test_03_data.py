"""Data: examples, labels, batches and the held-out split.

A batch is `(*inputs, labels)`. A label of IGNORE carries no loss.
"""

import math

import torch
from hypothesis import example
from hypothesis import strategies as st

from minillm import Seq2SeqConfig, Tokenizer
from minillm.data import Pairs, Rows, Windows, batches, random_tokens, sums
from minillm.data.pair_file import PairFile
from minillm.metrics import IGNORE

from . import parts
from .support.drawing import given
from .support.expect import assert_close, assert_equal
from .support.ledger import claim
from .support.observe import whole
from .support.strategies import seeds, sizes, sum_lists

PAD, BOS = 12, 14


@claim("data.random-corpus")
@given(V=st.integers(2, 20), seed=seeds)
@example(V=1000, seed=0).via("the decoder tutorial")
def test_the_random_corpus_is_uniform_noise_fixed_by_its_seed(V, seed):
    """It has the shape of text and none of the content: enough to follow tensors, nothing to learn from."""
    corpus = random_tokens(1000, 22, V, seed)

    assert corpus.shape == (1000, 22)
    assert_close(corpus.flatten().bincount() / 22_000, [1 / V] * V, within=0.02)
    assert_equal(random_tokens(1000, 22, V, seed), corpus)
    assert not torch.equal(random_tokens(1000, 22, V, seed + 1), corpus)


@claim("label.last-is-zero")
@given(B=sizes, T=sizes)
@example(B=9, T=22).via("the decoder tutorial's printout")
def test_the_last_label_is_a_filler_and_writing_it_leaves_the_inputs_alone(B, T):
    """No token follows the last. The tutorial writes 0 there; by default we write IGNORE."""
    ids = torch.randint(1, 1000, (B, T))

    inputs, tutorial_labels = whole(Rows(ids.clone(), filler=0))
    _, labels = whole(Rows(ids))

    assert_equal(inputs, ids)
    assert_equal(tutorial_labels[:, -1], [0] * B)
    assert_equal(labels[:, -1], [IGNORE] * B)


@claim("data.batch-count")
@given(N=st.integers(1, 30), B=sizes)
@example(N=1000, B=9).via("the decoder tutorial: 112 batches, the last of one row")
def test_batches_hold_every_example_once_so_the_last_may_be_short(N, B):
    """Dropping the short batch would leave the same few examples out of every evaluation."""
    ids = torch.arange(N)[:, None]

    inputs = [inputs for inputs, _ in batches(Rows(ids), B)]

    assert len(inputs) == math.ceil(N / B)
    assert_equal(torch.cat(inputs), ids)


@claim("windows.cover")
@given(N=st.integers(2, 40), T=sizes)
def test_windows_over_a_text_make_every_token_but_the_first_a_label_exactly_once(N, T):
    """So a loss over the windows is the loss of the whole text. Each window borrows its last label from the next."""
    text = torch.arange(N, dtype=torch.int16)  # each token is its own place

    [(inputs, labels)] = batches(Windows(text, T), size=N)

    scored = labels != IGNORE
    assert (inputs.shape, inputs.dtype) == ((math.ceil((N - 1) / T), T), torch.int64)
    assert labels[scored].tolist() == list(range(1, N))
    assert_equal(labels[scored], inputs[scored] + 1)


@claim("windows.move")
@given(T=st.integers(2, 12))
@example(T=64)
def test_windows_are_cut_at_another_place_each_epoch(T):
    """Otherwise a token would always be met at the same position, with the same amount of text before it."""
    windows = Windows(torch.arange(3 * T), T)

    epochs = [whole(windows, epoch) for epoch in range(T)]

    assert sorted(inputs[0, 0].item() for inputs, _ in epochs) == list(range(T))
    for inputs, labels in epochs:
        assert_equal(labels, torch.where(inputs < 3 * T - 1, inputs + 1, IGNORE))


@claim("file.split-at-equals")
@given(pairs=sum_lists)
def test_each_line_that_is_not_blank_is_split_at_its_equals_sign_and_trimmed(pairs, file_of):
    """A space or a carriage return left on an answer would be taught as part of it."""
    tidy = "".join(f"{question}={answer}\n" for question, answer in pairs)
    untidy = "\r\n \r\n".join(f" {question} = {answer} " for question, answer in pairs)

    assert list(PairFile(file_of(tidy))) == pairs
    assert list(PairFile(file_of(untidy))) == pairs


@claim("dataset.six-fields")
@given(pairs=sum_lists)
@example(pairs=[("16+75", "91")]).via("the peek tutorial: [1, 6, 10, 7, 5, 12, 12] and [9, 1, 12, 12]")
def test_a_pair_becomes_a_padded_question_and_a_padded_answer(pairs):
    """The tutorial stores six fields. The two texts and the two masks can be read back from the two rows of ids."""
    tokenizer = Tokenizer()

    source, _, labels = whole(Pairs(pairs, tokenizer, Seq2SeqConfig(reverse_source=False), filler=PAD))

    for (question, answer), asked, answered in zip(pairs, source, labels, strict=True):
        assert asked.tolist() == tokenizer.encode(question) + [PAD] * (7 - len(question))
        assert answered.tolist() == tokenizer.encode(answer) + [PAD] * (4 - len(answer))


@claim("seq.teacher-forcing")
@given(B=sizes, G=sizes, bos=st.integers(0, 20))
@example(B=1, G=4, bos=BOS).via("the peek tutorial, which feeds [2, 12, 12, 12] as [14, 2, 12, 12]")
def test_in_training_the_decoder_is_fed_bos_and_then_the_true_previous_token(B, G, bos):
    """This is teacher forcing: an early mistake cannot spoil the later steps, and all steps can run in one call."""
    targets = torch.randint(16, (B, G))

    previous = parts.teacher_inputs(targets, bos)

    assert_equal(previous, [[bos, *row[:-1]] for row in targets.tolist()])
    assert previous.dtype == torch.int64


@claim("dataset.teacher-inputs")
@given(pairs=sum_lists)
def test_a_batch_of_pairs_holds_the_decoders_inputs_beside_its_labels(pairs):
    """So the training loop needs to know nothing about decoders."""
    _, previous, labels = whole(Pairs(pairs, Tokenizer(), Seq2SeqConfig(), filler=PAD))

    assert_equal(previous[:, 0], [BOS] * len(pairs))
    assert_equal(previous[:, 1:], labels[:, :-1])


@claim("dataset.reverse-target")
def test_an_answer_can_be_taught_last_digit_first_with_its_padding_still_behind():
    """That is the order in which carries are worked out. The padding stays last because it means "stop"."""
    _, _, labels = whole(Pairs([("829+33", "862")], Tokenizer(), Seq2SeqConfig(reverse_target=True)))

    assert labels.tolist() == [[2, 6, 8, PAD]]


@claim("dataset.lengths-suffice")
@given(digits=st.integers(1, 6), seed=seeds)
@example(digits=3, seed=0).via("the peek tutorial: 7 and 4")
def test_sums_of_d_digits_need_2d_plus_1_places_for_the_question_and_d_plus_1_for_the_answer(digits, seed):
    """999+999=1998 fills both, which leaves no place for a token that says "stop"."""
    questions, answers = zip(*sums(55 if digits == 1 else 1500, digits, seed), strict=True)

    assert max(map(len, questions)) == 2 * digits + 1
    assert max(map(len, answers)) == digits + 1


@claim("sums.true-and-different")
@given(count=st.integers(20, 300), seed=seeds)
def test_generated_sums_are_true_and_different_even_with_the_operands_swapped(count, seed):
    """Any slice of them is then a fair test of a model trained on the rest."""
    pairs = sums(count, seed=seed)

    operands = [sorted(map(int, question.split("+"))) for question, _ in pairs]
    assert [answer for _, answer in pairs] == [str(a + b) for a, b in operands]
    assert len({(a, b) for a, b in operands}) == count
    assert sums(count, seed=seed) == pairs != sums(count, seed=seed + 1)


def operands_in(examples):
    """Read back from the batch, because that is what a model really receives."""
    return [frozenset(Tokenizer().decode(row.flip(0)).split("+")) for row in whole(examples)[0]]


@claim("split.disjoint")
@given(share=st.sampled_from([0.1, 0.3, 0.5]), seed=seeds)
def test_no_question_falls_on_both_sides_of_a_split_not_even_swapped(share, seed):
    """A model that has seen 3+5 gets 5+3 almost free, so testing on it measures memory."""
    table = [(f"{a}+{b}", str(a + b)) for a in range(10) for b in range(10)]
    pairs = Pairs(table * 2, Tokenizer(), Seq2SeqConfig())

    rest, held_out = pairs.split(share, seed)

    assert set(operands_in(rest)) & set(operands_in(held_out)) == set()
    assert len(rest) + len(held_out) == 200
    assert len(set(operands_in(held_out))) == math.ceil(share * 55)


@claim("split.text")
@given(N=st.integers(4, 3000), seed=seeds)
@example(N=4, seed=0)
def test_each_token_of_a_text_falls_on_one_side_of_a_split_and_stays_in_order(N, seed):
    """The text is split before it is cut into windows. Windows move each epoch, and would stray into held-out text."""
    rest, held_out = (part.ids.tolist() for part in Windows(torch.arange(N), 8).split(0.1, seed))

    assert sorted(rest + held_out) == list(range(N))
    assert (rest, held_out) == (sorted(rest), sorted(held_out))
    assert min(len(rest), len(held_out)) >= 2  # an input and its label
