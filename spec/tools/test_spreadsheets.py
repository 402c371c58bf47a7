"""A spreadsheet's file reads as its cells."""

import csv
import io
from pathlib import Path

import pytest
import torch
from hypothesis import strategies as st

from minillm import InputError
from minillm.data import sums
from minillm.data.pair_file import PairFile

from ..support.drawing import given
from .commands import ADDER, weights_in

SUMS = [("7+8", "15"), ("90+10", "100"), ("5+61", "66"), ("2+2", "4")]
PHRASES = [("Stop.", "Halt."), ("No, sir.", "Nein, Herr."), ('Say "hi".', "Sag »hi«."), ("a=b; c", "x")]


def read(name, text, **options):
    Path(name).write_text(text, encoding="utf-8", newline="")
    return list(PairFile(name, **options))


def saved(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


LAYOUTS = {
    "as they are": lambda pairs: pairs,
    "a header": lambda pairs: [("Question", "Answer"), *pairs],
    "languages": lambda pairs: [("English", "German"), *pairs],
    "a title and a header": lambda pairs: [("My data", ""), ("", ""), ("问题", "答案"), *pairs],
    "a header of two rows": lambda pairs: [("Given", "Wanted"), ("input", "output"), *pairs],
    "a header twice": lambda pairs: [("src", "tgt"), *pairs[:2], ("src", "tgt"), *pairs[2:]],
    "answers first": lambda pairs: [("answer", "question"), *(pair[::-1] for pair in pairs)],
    "empty columns and rows": lambda pairs: [*(("", q, "", a, "") for q, a in pairs), [""] * 5],
    "a column of signs": lambda pairs: [(q, "=", a) for q, a in pairs],
    "named among others": lambda pairs: [("", "input", "output", "by"), *((n, *p, "me") for n, p in enumerate(pairs))],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name, delimiter", [("a.csv", ","), ("A.CSV", ";"), ("a.tsv", "\t"), ("a.txt", "\t")])
def test_the_cells_are_the_pairs(name, delimiter, layout, folder):
    for pairs in (SUMS, PHRASES):
        for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_ALL):
            assert read(name, saved(LAYOUTS[layout](pairs), delimiter=delimiter, quoting=quoting)) == pairs


cells = st.text('ab"=,; \t\né', min_size=1, max_size=6).map(lambda text: f"x{text}y")


@given(pairs=st.lists(st.tuples(cells, cells), min_size=1, max_size=5))
def test_any_cells_come_back_from_a_csv(pairs, folder):
    assert read("a.csv", saved(pairs), separator=",") == pairs


@pytest.mark.parametrize(
    "name, line",
    [
        ("a.csv", '"{}={}"'),
        ("a.csv", "{}={},,"),
        ("a.csv", "{}={};;"),
        ("a.csv", '"{}", "{}"'),
        ("a.tsv", '"{}"\t{}'),
        ("a.txt", "{} => {}"),
        ("a.txt", "{} == {}"),
        ("a.txt", "{} -> {}"),
        ("a.txt", "{},{}"),
    ],
)
def test_other_ways_of_writing_a_sum(name, line, folder):
    assert read(name, "".join(line.format(*pair) + "\r\n" for pair in SUMS)) == SUMS


@pytest.mark.parametrize("above", ["sep=;\n", "Addition;Total\n", "#separator:semicolon\n#html:false\n"])
def test_what_a_program_puts_above_the_pairs_is_none(above, folder):
    assert read("a.csv", above + saved(SUMS, delimiter=";")) == SUMS


@pytest.mark.parametrize("name", ["a.txt", "a.tsv"])
@pytest.mark.parametrize(
    "pairs",
    [
        [('"Hi," he said.', '"Hallo", sagte er.'), ('"Go"', '"Geh"')],
        [("Yes.", "Ja."), ('"Go"', '"Geh"'), ("No.", "Nein.")],
        [('"It opens', "here"), ("and", 'closes"')],
        [("total", "=SUM(B2:B5)"), ("first", "=B2")],
    ],
)
def test_typed_quotes_and_formulas_stay_as_typed(name, pairs, folder):
    assert read(name, "".join(f"{question}\t{answer}\n" for question, answer in pairs)) == pairs


def test_a_total_below_numbers_is_no_pair(folder):
    assert read("a.csv", saved([*SUMS, ("Total", "185")])) == SUMS


def test_a_number_that_a_spreadsheet_formatted_is_learnt_as_written_and_the_run_says_so(cli):
    assert read("a.csv", saved([*sums(20), ("999+8", "1,007")]))[-1] == ("999+8", "1,007")
    assert "the format of '1,007'" in cli(ADDER.replace("sums.txt", "a.csv")).err


def test_a_comparisons_answer_is_no_arrow(folder):
    assert read("a.txt", "3?2=>\n1?2=<\n") == [("3?2", ">"), ("1?2", "<")]


@pytest.mark.parametrize(
    "name, text, cause",
    [
        ("a.txt", "Go.\tGeh.\tby me\n", "line 1: a third column, number 3, holds 'by me'.*--columns 1,2"),
        ("a.csv", "a,b\nc,d\nNo, sir,Nein\n", "line 3: a third column"),
        ("a.csv", 'a,b\n"c,d\ne,f\n', "line 2: a quoted cell is not closed"),
        ("a.csv", "one,1\ntwo,2\nTotal,3\n", "line 3: looks like a total"),
        ("a.csv", "1,5;2\n2,5;3\n", "either ',' or ';'"),
        ("a.csv", "a,b\nc,\ne,f\n", "line 2: the answer is empty"),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_cause(name, text, cause, folder):
    with pytest.raises(InputError, match=cause):
        read(name, text)


@pytest.mark.parametrize(
    "line, options",
    [("{0}+{1}=,{2}", ""), ("{0} + {1},{2}", ""), ("{2},x,{0}+{1}", "--columns 3,1"), ("{0}+{1}_{2}", "--separator _")],
)
def test_the_model_is_the_clean_files_and_remembers_how_its_file_is_read(line, options, cli):
    rows = [row.replace("=", "+").split("+") for row in Path("sums.txt").read_text(encoding="utf-8").split()]
    Path("a.csv").write_text("".join(line.format(*row) + "\n" for row in rows), encoding="utf-8")
    cli(f"{ADDER} --device cpu --out clean.pt")

    trained = cli(f"{ADDER.replace('sums.txt', 'a.csv')} --device cpu {options}")

    assert "first pair, as read: '{}+{}' -> '{}'".format(*rows[0]) in trained.err
    assert torch.equal(weights_in("seq2seq.pt"), weights_in("clean.pt"))
    scores = [cli(f"eval seq2seq.pt {file} --json").json for file in ("a.csv", "sums.txt")]
    assert scores == [cli("eval clean.pt sums.txt --json").json] * 2
    assert cli("train seq2seq a.csv --resume --steps 4 --json").json["steps"] == 4
