"""Errata of the peek tutorial's tokenizer and data.

Each test shows the counterexample, then the right behaviour. `PEEK` holds outputs of the tutorial's own code.
"""

import pytest
import torch

from minillm import Seq2SeqConfig, Tokenizer
from minillm.data import Pairs, as_question
from minillm.data.files import read_text
from minillm.data.pair_file import PairFile

from ..support.expect import refused
from ..support.ledger import claim
from ..support.observe import whole
from .recorded import PEEK

PAD, EOS = 12, 15


@claim("tok.unknown-dropped")
def test_an_unknown_character_is_refused_where_the_tutorial_drops_it():
    """Dropping one leaves another question, which the model answers with full confidence."""
    tokenizer = Tokenizer()

    for text, read_as, unknown in [("12-8", "128", "-"), ("1.5+2", "15+2", "."), ("１２＋８", "", "１")]:
        assert tokenizer.decode(PEEK["encoded"][text]) == read_as
        with refused(f"the character {unknown!r} is not in the vocabulary"):
            tokenizer.encode(text)


@claim("tok.no-truncation")
def test_a_text_that_is_too_long_is_refused_where_the_tutorial_lets_it_stick_out():
    """It would fail later, when a batch is stacked. Cutting it would be worse: 1234+56 is another sum."""
    assert len(PEEK["padded to 7"]["1234+5678"]["input_ids"]) == 9

    with refused("'1234+5678' has 9 characters, but at most 7 fit"):
        Tokenizer().pad(["9", "1234+5678"], 7)
    with refused(f"'{'1' * 40}' has 1000 characters"):  # the message stays one short line
        Tokenizer().pad(["1" * 1000], 7)


@claim("tok.padding-needs-both")
def test_padding_always_takes_a_length_where_the_tutorial_ignores_a_request_without_one():
    """Its rows stay ragged, and cannot become a tensor."""
    assert [len(row) for row in PEEK["padded without a length"]] == [1, 2]

    assert Tokenizer().pad(["1", "12"], 2).tolist() == [[1, PAD], [1, 2]]


@claim("tok.literal-pad")
def test_text_that_spells_a_special_token_is_ordinary_text():
    """In the tutorial it becomes the token itself while its mask says content, so the user's text steers the model."""
    tutorials = PEEK["padded to 7"]["<|pad|>1"]
    assert (tutorials["input_ids"][0], tutorials["attention_mask"][0]) == (PAD, 1)

    tokenizer = Tokenizer.from_text("<|pad|>1")
    assert tokenizer.mask(tokenizer.pad(["<|pad|>1"], 9)).tolist() == [[True] * 8 + [False]]


@claim("decode.one-token-tensor")
def test_a_tensor_of_one_id_decodes_like_a_list_of_one():
    """`squeeze` removes every axis of size one, and what is left is a number, not a row."""
    ids = torch.tensor([5])
    assert PEEK["raised"]["decoding tensor([5])"] == "TypeError"

    assert Tokenizer().decode(ids) == Tokenizer().decode([5]) == "5"


@claim("decode.bad-shape-or-id")
def test_decoding_takes_one_row_of_known_ids():
    """The tutorial reads two samples of one digit as one answer of two."""
    assert PEEK["decoded"]["[[1], [2]]"] == "12"

    for ids in (torch.tensor([[1], [2]]), torch.tensor(1)):
        with refused("decode takes a single row of ids"):
            Tokenizer().decode(ids)
    for id in (-1, 16):
        with refused(f"id {id} is outside a vocabulary of 16"):
            Tokenizer().decode([id])


@claim("decode.no-stop")
def test_decoding_stops_at_the_end_of_the_answer_where_the_tutorial_reads_on():
    """What a model writes after "stop" is noise. Skipping the stop glues that noise onto the answer."""
    for end in (PAD, EOS):
        assert PEEK["decoded"][str([1, end, 2])] == "12"
        assert Tokenizer().decode([1, end, 2]) == "1"


@claim("vocab.equals-unused")
def test_the_equals_sign_has_an_id_that_no_example_contains(file_of):
    """Lines are cut at it, so its row is never trained. The tutorial would feed it in; we read "1+1=" as "1+1"."""
    tokenizer, config = Tokenizer(), Seq2SeqConfig()
    batch = whole(Pairs(PairFile(file_of("1+1=2\n")), tokenizer, config))
    assert tokenizer.encode("1+1=")[-1] not in torch.cat(batch, dim=1)

    assert as_question(" 1+1= ", tokenizer, config) == "1+1"
    assert as_question("1+1=", tokenizer, Seq2SeqConfig(equals_in_source=True)) == "1+1="
    with refused("the model has never seen a question with '=' in it"):
        as_question("=1+1", tokenizer, config)


@claim("file.bad-lines-skipped")
def test_a_line_without_an_equals_sign_is_refused_where_the_tutorial_trains_on_it(file_of):
    """`find` returns -1 instead of raising, so the handler that should skip the line can never run."""
    assert PEEK["files"]["1+1\n"] == [["1+1", "1+1"]]

    with refused("data.txt, line 3: no '=' between question and answer in '1+1'"):
        PairFile(file_of("2+2=4\n\n1+1\n"))


@claim("file.no-validation")
def test_an_empty_side_or_a_second_equals_sign_is_refused(file_of):
    """The tutorial takes all three as examples."""
    for line, taken_as, cause in [
        ("1+1=\n", ["1+1", ""], "the answer is empty"),
        ("=2\n", ["", "2"], "the question is empty"),
        ("1+1=2=2\n", ["1+1", "2=2"], "more than one '='"),
    ]:
        assert PEEK["files"][line] == [taken_as]
        with refused(f"data.txt, line 1: {cause}"):
            PairFile(file_of(line))


@claim("file.bom")
def test_a_byte_order_mark_is_not_part_of_the_first_question(file_of):
    """Windows programs write one, and it is invisible. The tutorial's tokenizer drops it, but its reader does not."""
    assert PEEK["files"]["\ufeff1+1=2\n"] == [["\ufeff1+1", "2"]]
    assert PEEK["files"]["\ufeff\n1+1=2\n"] == [["\ufeff", "\ufeff"], ["1+1", "2"]]

    assert list(PairFile(file_of("\ufeff1+1=2\n"))) == list(PairFile(file_of("\ufeff\n1+1=2\n"))) == [("1+1", "2")]
    assert read_text(file_of("\ufefftext")) == "text"


@claim("dataset.unequal-lists")
def test_a_question_travels_with_its_answer_where_the_tutorial_keeps_two_lists():
    """Its length is that of the questions, so it notices a missing answer late and a spare one never."""
    assert PEEK["loaded"] == {"2 questions, 1 answer": "IndexError", "1 question, 2 answers": 1}

    with pytest.raises(ValueError, match="not enough values"):
        whole(Pairs([("1+1", "2"), ("2+2",), ("3+3", "6")], Tokenizer(), Seq2SeqConfig()))
