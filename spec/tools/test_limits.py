"""Limits and constants: what is refused, and the sizes that keep memory in bounds."""

import math
from dataclasses import replace
from pydoc_data.topics import topics

import torch
from hypothesis import strategies as st

from minillm import LMConfig, Seq2SeqConfig, Tokenizer, answer, generate
from minillm.data import Pairs, Rows, Windows, default_text, sums
from minillm.model import decoding
from minillm.training import evaluate

from ..support.drawing import given
from ..support.expect import refused
from ..support.ledger import claim
from ..support.observe import inputs_of
from ..support.strategies import fresh, random_ids, scrambled, texts
from ..test_03_data import operands_in
from ..test_09_decoding import greedy_by_loop

SMALL = LMConfig(vocab_size=7, layers=2, context=4)


@claim("vocab.limits")
def test_a_vocabulary_has_no_repeats_and_at_most_30_000_characters():
    """A repeat would make an id that nothing encodes to. The limit lets a long text be held in 16 bits a character."""
    many = "".join(map(chr, range(30_001)))

    assert len(Tokenizer(many[:-1])) == 30_004
    with refused("30,001 different characters are over the limit of 30,000"):
        Tokenizer(many)
    with refused("a character is listed twice in the vocabulary"):
        Tokenizer("aba")


@claim("tok.long-text")
@given(text=texts.filter(bool), piece=st.integers(1, 8))
def test_a_long_text_is_encoded_in_pieces_to_the_same_ids_at_two_bytes_each(text, piece):
    """A Python list of ids would take eight times the size of the file."""
    ids = Tokenizer().encode_long(text, piece)

    assert ids.tolist() == ["0123456789+=".index(character) for character in text]
    assert ids.element_size() == 2


@claim("data.default-text")
def test_the_default_text_is_each_of_pythons_help_topics_once():
    """A topic that appeared twice could fall on both sides of the held-out split."""
    text, distinct = default_text(), set(topics.values())

    assert all(topic in text for topic in distinct)
    assert len(text) == len("\n".join(distinct))


@claim("sums.short-operands")
def test_sums_favour_short_operands_and_cannot_outnumber_those_that_exist():
    """Drawn evenly from 0 to 999, one operand in a hundred would be a single digit, and 1+1 would never be learned."""
    lengths = [len(operand) for question, _ in sums(500) for operand in question.split("+")]

    assert all(lengths.count(digits) > 200 for digits in (1, 2, 3))
    assert len(sums(55, digits=1)) == 55
    with refused("there are fewer than 56 different sums of 1-digit numbers"):
        sums(56, digits=1)


@claim("split.passages")
def test_held_out_text_is_whole_passages_from_all_over_chosen_by_the_seed():
    """A book's last tenth may be its index. Passages are a twentieth of the text, up to 1,024 tokens."""

    def passages_held_out(N, length, seed):
        ids = Windows(torch.arange(N), 8).split(0.2, seed)[1].ids
        assert (ids // length).unique(return_counts=True)[1].unique().tolist() == [length]
        return (ids // length).unique().tolist()

    assert [len(passages_held_out(N, length, 0)) for N, length in [(20, 2), (2000, 100), (52_000, 1024)]] == [2, 4, 10]
    assert passages_held_out(2000, 100, 1) == passages_held_out(2000, 100, 1) != passages_held_out(2000, 100, 2)
    with refused("too little text to hold any out"):
        Windows(torch.arange(3), 8).split(0.2, seed=0)


@claim("split.seeded")
def test_a_split_follows_its_seed_can_be_split_again_and_leaves_neither_side_empty():
    """A resumed run must hold out the same questions, or it would train on what it is tested on."""
    pairs = Pairs(sums(40), Tokenizer(), Seq2SeqConfig())

    rest, held_out = pairs.split(0.5, seed=1)

    assert operands_in(pairs.split(0.5, seed=1)[1]) == operands_in(held_out) != operands_in(pairs.split(0.5, seed=2)[1])
    assert {sum for part in rest.split(0.5, seed=2) for sum in operands_in(part)} == set(operands_in(rest))
    assert [len(part) for part in Pairs(sums(2), Tokenizer(), Seq2SeqConfig()).split(0.01, seed=0)] == [1, 1]
    with refused("too few different questions to hold any out"):
        Pairs([("1+2", "3"), ("2+1", "3")], Tokenizer(), Seq2SeqConfig()).split(0.5, seed=0)


@claim("config.limits")
def test_every_other_impossible_setting_is_refused_by_name_too():
    """The tutorial reads a hidden width of 0 as "the default". A wrong setting should never pass for another."""
    for name in ("vocab_size", "width", "heads", "layers", "context", "hidden"):
        for size in (0, 2.0, 10**6 + 1):
            with refused(f"{name} must be a whole number from 1 to"):
                LMConfig(**{name: size})
    for rate in (-0.1, 1):
        with refused("dropout must be at least 0 and less than 1"):
            LMConfig(dropout=rate)
    for name, choices in {"norm": "post or pre", "positions": "learned or rotary", "init": "small or tutorial"}.items():
        with refused(f"{name} must be {choices}, not 'other'"):
            LMConfig(**{name: "other"})

    largest = LMConfig(vocab_size=475_000, context=1000, width=1000, layers=2)  # (V + P) * E + L * 12 * E * E
    with refused("parameters must be a whole number from 1 to 500,000,000, not 500001000"):
        replace(largest, context=1001)


@claim("seq.limits")
def test_impossible_sizes_and_unknown_ids_are_refused_by_name(device):
    """torch would fail later, in words about its own internals, or fill the memory first."""
    for name in ("vocab_size", "width", "hidden", "layers", "source_length", "target_length"):
        with refused(f"{name} must be a whole number from 1 to"):
            Seq2SeqConfig(**{name: 0})
    with refused("vocab_size 4 leaves no room beside the four special tokens"):
        Seq2SeqConfig(vocab_size=4)
    with refused("parameters must be a whole number from 1 to 500,000,000, not 600160000"):
        Seq2SeqConfig(hidden=5000, layers=2)

    model = fresh(Seq2SeqConfig(vocab_size=5), device)
    known, unknown = torch.tensor([[[4]], [[5]]], device=device)
    for source, previous in [(unknown, known), (known, unknown)]:
        with refused("id 5 is outside a vocabulary of 5"):
            model(source, previous)


@claim("val.bounded-batches")
def test_evaluation_takes_2048_tokens_at_a_time_or_one_row_if_that_is_longer(device):
    """Memory grows with the tokens in a batch, so a fixed number of rows would not be safe for long ones."""
    model = scrambled(LMConfig(vocab_size=2, width=2, heads=1, layers=1, context=2049), device)
    seen = inputs_of(model)

    evaluate(model, Rows(random_ids(model, 2049, 1)))
    evaluate(model, Rows(random_ids(model, 3, 1024)))
    evaluate(model, Rows(random_ids(model, 2, 2049)))

    assert [len(ids) for ids in seen] == [2048, 1] + [2, 1] + [1, 1]


@claim("sample.limits")
def test_senseless_generation_settings_are_refused_by_name(device):
    """A negative temperature would run, and quietly prefer the worst tokens."""
    model = scrambled(SMALL, device)
    prompt = random_ids(model, 1, 2)
    senseless = {"max_new_tokens": [-1, 10**6 + 1], "temperature": [-0.1, math.inf], "top_k": [0], "top_p": [0, 1.1]}

    for name, values in senseless.items():
        for value in values:
            with refused(f"{name} must be"):
                decoding.generate(model, prompt, **{"max_new_tokens": 1, name: value})
            with refused(f"{name} must be"):
                generate(model, prompt, **{"max_new_tokens": 1, name: value})
    with refused("generate continues a language model's text; use answer for a seq2seq"):
        generate(scrambled(Seq2SeqConfig(), device), prompt, 1)


def test_the_textbook_generates_greedily_by_default_as_the_fast_way_does(device):
    model = scrambled(SMALL, device)
    prompt = random_ids(model, 8, 2)

    assert decoding.generate(model, prompt, 6).equal(greedy_by_loop(model, prompt, 6))


@claim("seq.question-limits")
def test_a_question_that_is_empty_or_too_long_is_refused(device):
    """The model would answer seven PADs as readily as anything else."""
    model = scrambled(Seq2SeqConfig(width=5, hidden=6), device)

    with refused("the question is empty"):
        answer(model, Tokenizer(), "")
    with refused("the question has 8 characters, but at most 7 fit"):
        answer(model, Tokenizer(), ["123+567", "123+5678"])
