"""Files as people really save them."""

import io
import os
import tracemalloc
from pathlib import Path

import pytest
import torch

from minillm import InputError, Tokenizer
from minillm.data.files import decode_text, numbered_lines, read_scorable, read_text
from minillm.data.pair_file import PairFile
from minillm.errors import MAX_CHARACTERS, MAX_FILE_BYTES, MAX_PAIR_LENGTH

from ..support.expect import refused
from ..support.ledger import claim
from .commands import ADDER, WRITER, weights_in

CLEAN = "一 加 é=二\n1+2=3\n"
RESAVED = {
    "byte-order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "separate accents": lambda text: text.replace("é", "e\u0301"),
    "CR": lambda text: text.replace("\n", "\r"),
}
RETYPED = RESAVED | {
    "no last line end": str.rstrip,
    "blank lines": lambda text: "\n \n" + text.replace("\n", "\n\t\n\n"),
    "spaces": lambda text: text.replace("=", " = ").replace("\n", " \n"),
    "wide spaces": lambda text: text.replace("=", "\u3000=\xa0"),
    "tab": lambda text: text.replace("=", "\t"),
    "tab and an empty column": lambda text: text.replace("=", "\t").replace("\n", "\t\n"),
    "tabs around the sign": lambda text: text.replace("=", "\t=\t"),
    "a tab before the sign": lambda text: text.replace("=", "\t="),
    "two files joined": lambda text: "\ufeff" + text.replace("\n", "\n\ufeff", 1),
}


@pytest.mark.parametrize("form", RETYPED)
def test_pairs_read_the_same_however_they_were_saved(form, file_of):
    assert list(PairFile(file_of(RETYPED[form](CLEAN)))) == [("一 加 é", "二"), ("1+2", "3")]


@pytest.mark.parametrize("form", RESAVED)
def test_text_reads_the_same_however_it_was_saved(form, file_of):
    assert read_text(file_of(RESAVED[form](CLEAN))) == CLEAN


def test_the_separator_leaves_no_trace_in_the_model(cli):
    text = Path("sums.txt").read_text(encoding="utf-8")
    cli(f"{ADDER} --device cpu --out clean.pt")
    Path("sums.txt").write_text(text.replace("=", " -> "), encoding="utf-8")
    cli(f"{ADDER} --device cpu --separator=->")
    assert torch.equal(weights_in("seq2seq.pt"), weights_in("clean.pt"))


def test_a_prompt_joins_its_accents_as_a_file_does():
    assert Tokenizer("eé").as_typed("e\u0301") == "é"
    assert Tokenizer("e\u0301").as_typed("e\u0301") == "e\u0301"


def test_beside_a_tab_an_equals_sign_is_text(file_of):
    assert list(PairFile(file_of("x+1=3\tx=2\n"))) == [("x+1=3", "x=2")]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "data.txt: the file holds no pairs"),
        ("My sums\n1+1=2\n", "line 1: no '='"),
        ("1+1=2\n\n1+2＝3\n", "line 3: no '='"),
        ("1+1\t2\n1+2=3\n", r"line 2: no '\\t'"),
        ("Mixed=Ordered\n" + "ba=ab\n" * 11, "line 1: looks like a title row"),
        ("1+1\t\n", "line 1: the answer is empty"),
        ("1+1=2\n1+2= \n", "line 2: the answer is empty"),
        ("1+1\t2\n\t3\n", "line 2: the question is empty"),
        ("1+1=2=2\n", "line 1: more than one"),
        ("1+1=2\n" + "1" * (MAX_PAIR_LENGTH - 1) + "=1", "line 2: the line has 1,001 characters"),
    ],
)
def test_an_ambiguous_file_is_refused_with_its_line_and_cause(text, cause, file_of):
    with pytest.raises(InputError, match=cause):
        PairFile(file_of(text))


def test_a_word_list_whose_every_line_has_its_own_characters_has_no_title(file_of):
    words = [(chr(0x4E00 + n), chr(0x5E00 + n)) for n in range(20)]
    assert list(PairFile(file_of("".join(f"{q}={a}\n" for q, a in words)))) == words


@pytest.mark.parametrize(("encoding", "line"), [("gbk", 2), ("utf-16", 1), ("utf-16-le", 1), ("utf-32", 1)])
def test_another_encoding_is_refused(encoding, line, file_of):
    with pytest.raises(InputError, match=f"data.txt, line {line}: not UTF-8"):
        read_text(file_of("1+1=2\n" + CLEAN, encoding))


@pytest.mark.parametrize(
    ("line", "cause"),
    [("1-1=0", "the character '-'"), ("100+100=200", "the question has 7"), ("1+1=2000", "the answer has 4")],
)
def test_a_validation_pair_that_the_model_cannot_hold_is_refused_before_training(line, cause, cli, file_of):
    cli(f"{ADDER} --val {file_of(f'1+1=2{os.linesep}{line}')}").assert_refused(f"data.txt, line 2: {cause}")


def test_a_few_pairs_that_the_model_cannot_hold_count_as_wrong(cli, file_of):
    mixed = file_of("1+1=2\n1+2=3\n1+3=4\n1-1=0\n100+100=200\n")

    trained, evaluated = cli(f"{ADDER} --val {mixed} --json").json, cli(f"eval seq2seq.pt {mixed} --json").json

    assert (trained["sequences"], trained["unscored"]) == (evaluated["sequences"], evaluated["unscored"]) == (5, 2)
    assert "Counted as wrong: 2 pairs" in cli(f"eval seq2seq.pt {mixed}").out


def test_a_text_is_scored_without_the_characters_that_training_never_met(cli, file_of):
    ending = file_of("床前明月光，举头望明月。")

    trained, evaluated = cli(f"{WRITER} --val {ending} --json").json, cli(f"eval lm.pt {ending} --json").json

    assert (trained["tokens"], trained["unscored"]) == (evaluated["tokens"], evaluated["unscored"]) == (8, 3)
    assert "Not scored: 3 characters" in cli(f"eval lm.pt {ending}").out


def test_a_text_of_which_half_is_unknown_or_one_character_is_known_cannot_be_scored(file_of):
    def scorable(text):
        return read_scorable(file_of(text), Tokenizer("a\n"))

    assert (scorable("aaaxy"), scorable("aa")) == (("aaa", 2), ("aa", 0))
    with refused("data.txt, line 2: the character 'x' is not in the vocabulary, and nor is half of the text"):
        scorable("\naxy")
    with refused("data.txt: too little text to score"):
        scorable("a")


def test_a_pipe_is_read_in_pieces_and_refused_as_soon_as_it_is_too_long(monkeypatch):
    text = "line\n" * 40_000
    monkeypatch.setattr("minillm.data.files.MAX_FILE_BYTES", len(text))
    assert decode_text(io.BytesIO(text.encode()), "stdin") == text

    endless = io.BytesIO(10 * text.encode())
    monkeypatch.setattr(endless, "close", lambda: None)
    with refused("stdin: larger than the limit"):
        decode_text(endless, "stdin")
    assert endless.tell() < 2 * len(text)


def test_prompts_keep_their_line_numbers_and_their_spaces():
    assert list(numbered_lines(" a \n\n \nX\n")) == [(1, " a "), (4, "X")]


def test_input_past_a_limit_is_refused(cli, file_of):
    assert len(PairFile(file_of("1" * (MAX_PAIR_LENGTH - 2) + "=1"))) == 1
    os.truncate("text.txt", MAX_FILE_BYTES + 1)
    cli(WRITER).assert_refused("text.txt: larger than the limit of 500 MB")
    many = file_of("".join(chr(0x20000 + n) for n in range(MAX_CHARACTERS + 1)))
    cli(f"train lm {many}").assert_refused("data.txt: 30,001 different characters")


def test_pairs_take_a_few_times_their_files_size(file_of):
    path = file_of("".join(f"{n}+{n}={2 * n}\n" for n in range(10_000)))
    tracemalloc.start()
    pairs, (_, peak) = PairFile(path), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(pairs) == 10_000
    assert peak < 10 * Path(path).stat().st_size


@claim("file.utf-8")
def test_a_file_is_read_as_utf_8_and_any_other_encoding_is_refused(file_of):
    """Read in another encoding, é becomes two characters, and the model learns them without complaint."""
    assert read_text(file_of("é你")) == "é你"
    with refused("data.txt, line 2: not UTF-8 text"):
        read_text(file_of("a\né", encoding="latin-1"))
