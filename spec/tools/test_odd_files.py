"""Files at the edge of each rule by which pairs are read."""

import pytest

from minillm import InputError, Seq2SeqConfig
from minillm.data.pair_file import PairFile

from .test_spreadsheets import read

DOUBLES = "".join(f"{n}+{n},{2 * n}\n" for n in range(3))
DOUBLED = "0+0→0|1+1→2|2+2→4"

# A file's name and text, and its pairs as question→answer|question→answer.
READABLE = {
    "a cell that starts with a sign": ("a.csv", "a,=b\nc,=d\n", "a→=b|c→=d"),
    "the same between tabs": ("a.tsv", "a\t=b\nc\t=d\n", "a→=b|c→=d"),
    "a comma and a space before a sign": ("a.csv", "a, b=c\nd=e\nf=g\n", "a, b→c|d→e|f→g"),
    "a quoted comma before a sign": ("a.csv", '"a, b=c"\n"d, e=f"\n', "a, b→c|d, e→f"),
    "a sign that ends the first cell": ("a.txt", "1+1=,2\n\n1+2=,3\n", "1+1=→2|1+2=→3"),
    "commas in every question": ("a.txt", "1,2=3\n4,5=9\n", "1,2→3|4,5→9"),
    "signs among many blank lines": ("a.txt", "1,2=3\n\n\n\n4,5=9\n", "1,2→3|4,5→9"),
    "tabs beside a comma in every row": ("a.txt", "a, b\tc\t\nd, e\tf\t\n", "a, b→c|d, e→f"),
    "quoted semicolons in every row": ("a.csv", '"a;b",c\n"d;e",f\n', "a;b→c|d;e→f"),
    "needless quotes beside them": ("a.csv", 'x,y\n"a;b","c"\nd,"e;f"\ng,h\n', "x→y|a;b→c|d→e;f|g→h"),
    "quoted commas in a text file": ("a.txt", '"a,b";c\n"d,e";f\n', "a,b→c|d,e→f"),
    "whole lines in quotes": ("a.csv", '"a=b"\n"c=d"\n', "a→b|c→d"),
    "two commas and one semicolon": ("a.csv", "a,b,c;d\ne,f,g;h\n", "a,b,c→d|e,f,g→h"),
    "a semicolon in some rows only": ("a.csv", "a;b=c\nd=e\nf=g\n", "a;b→c|d→e|f→g"),
    "an arrow in one row of three": ("a.txt", "a->b,c\nd,e\nf,g\n", "a->b→c|d→e|f→g"),
    "a sign in one row of three": ("a.txt", "a=b,c\nd,e\nf,g\n", "a=b→c|d→e|f→g"),
    "spaces after tabs": ("a.txt", "a\t b\nc\t d\n", "a→b|c→d"),
    "a quote inside a quoted cell": ("a.tsv", '"a ""b"" c"\td\n', 'a "b" c→d'),
    "a doubled quote at the end of a quoted cell": ("a.tsv", '"a, ""b"""\tc\n', 'a, "b"→c'),
    "a bare quote after the first letter": ("a.tsv", 'a"b\t"c, d"\n', 'a"b→"c, d"'),
    "a bare quote before the last letter": ("a.tsv", 'ab"c\t"c, d"\n', 'ab"c→"c, d"'),
    "a bare header above quoted cells": ("a.tsv", 'q\ta\n"b"\t"c"\n', "b→c"),
    "a bare cell below quoted ones": ("a.tsv", '"b"\t"c"\nd\te\n', '"b"→"c"|d→e'),
    "a line end in a quoted cell": ("a.tsv", '"a\nb"\tc\n', "a\nb→c"),
    "a tab in a quoted cell": ("a.tsv", '"a\tb"\tc\n', "a\tb→c"),
    "quotes that would join two lines": ("a.txt", '"a=b\nc=d"\n', '"a→b|c→d"'),
    "a quote that never closes": ("a.tsv", '"a\tb\nc\td\n', '"a→b|c→d'),
    "a quote that closes too soon": ("a.tsv", 'c\td\ne\t"f\n', 'c→d|e→"f'),
    "one pair that is called a total": ("a.csv", "Total,3\n", "Total→3"),
    "a total below one pair": ("a.csv", "1+2,3\nTotal,3\n", "1+2→3"),
    "a total that is a word": ("a.csv", DOUBLES + "total,gesamt\n", DOUBLED + "|total→gesamt"),
    "any words above three sums": ("a.csv", "Doubling,Twice\n" + DOUBLES, DOUBLED),
    "words above two sums": ("a.csv", "x,y\n0+0,0\n1+1,2\n", "x→y|0+0→0|1+1→2"),
    "such a header twice": ("a.csv", ("Doubling,Twice\n" + DOUBLES) * 2, f"{DOUBLED}|{DOUBLED}"),
    "five titles above a header": ("a.csv", "Title,\n" * 5 + "q,a\n" + DOUBLES, DOUBLED),
    "a title above any words": ("a.csv", "Title,\nDoubling,Twice\n" + DOUBLES, DOUBLED),
    "a header wider than its rows": ("a.csv", "Doubling,Twice,Remark\n" + DOUBLES, DOUBLED),
    "column names in the third row": ("a.csv", "x,y\nz,w\nq,a\n", "x→y|z→w|q→a"),
    "a named third column": ("a.csv", "q,a,by\n1+1,2,me\n", "1+1→2"),
    "a title of its own letters above nine rows": ("a.txt", "X=Y\n" + "a=b\n" * 9, "X→Y" + "|a→b" * 9),
    "the same above a rare letter": ("a.txt", "X=Y\n" + "a=b\n" * 10 + "c=c\n", "X→Y" + "|a→b" * 10 + "|c→c"),
}


@pytest.mark.parametrize("case", READABLE)
def test_the_pairs_are_what_a_person_would_read(case, folder):
    name, text, pairs = READABLE[case]

    assert "|".join(map("→".join, read(name, text))) == pairs


def no(separator, line):
    return f"no {separator!r} between question and answer in {line!r}; delete a title row, or give --separator"


def third(cell, number=3):
    return (
        f"a third column, number {number}, holds {cell!r}; choose the question's and the answer's, as in --columns 1,2"
    )


TITLE = "looks like a title row; delete it, or move it down if not"
LONG = "the line has 1,001 characters, but at most 1,000 fit"

# A file's name and text, and the line and cause of its refusal.
REFUSED = {
    "a line below a program's own": ("a.csv", "sep=;\n#html:false\na;b\nc\n", 4, no(";", "c")),
    "a long line amid others": ("a.txt", "\na=b\n" + "c" * 1001 + "\nd=e\n", 3, LONG),
    "a long quoted cell": (
        "a.csv",
        'a,"' + "b\n" * 500 + 'b"\n',
        1,
        "the pair has 1,002 characters, but at most 1,000 fit",
    ),
    "prose": ("a.txt", "w" * 50 + "\n", 1, no("=", "w" * 40)),
    "one column": ("a.csv", "a\nb\n", 1, no("=", "a")),
    "a semicolon in too few rows": ("a.csv", "a;b\nc\nd\n", 2, no(";", "c")),
    "a comma in too few lines of text": ("a.txt", "a,b\nc\nd\n", 1, no("=", "a,b")),
    "an arrow in half the lines": ("a.txt", "a->b\nc\n", 2, no("->", "c")),
    "two signs in half the lines": (
        "a.txt",
        "a=b=c,d\ne,f\n",
        1,
        "more than one '='; use a separator that neither side contains",
    ),
    "a sign before every line's sides": (
        "a.txt",
        "=a=b\n=c=d\n",
        1,
        "more than one '='; use a separator that neither side contains",
    ),
    "two delimiters": ("a.csv", "1,5;2\n", 1, "either ',' or ';' could part the cells; say which with --separator"),
    "a missing column": ("a.csv", "a,,b\nc,,d\ne,\n", 3, "there is no column 3"),
    "a long third cell": ("a.csv", "a,b," + "c" * 40, 1, third("c" * 30)),
    "a stray first cell": ("a.csv", ",a,b\n,c,d\ne,\n", 3, third("e", 1)),
    "a first cell in half the rows": ("a.csv", ",a,b\nx,c,d\n", 2, third("x", 1)),
    "a third cell below two names": ("a.csv", "q,a\nb,c\nd,e\nf,g,h\n", 4, third("h")),
    "a third column below unknown names": ("a.csv", "x,y,z\n" + "1,2,3\n" * 3, 2, third("3")),
    "a question missing before a sign": (
        "a.txt",
        "=a\n=b\n",
        1,
        "the question is empty; complete the line, or delete it if it is a title",
    ),
    "a title of its own letters above ten rows": ("a.txt", "X=Y\n" + "a=b\n" * 7 + "a=c\n" * 3, 1, TITLE),
    "a total below a last answer in letters": (
        "a.csv",
        "1,2\n3,x\nTotal,4\n",
        3,
        "looks like a total; delete it, or move it up if not",
    ),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_refusal_gives_the_file_the_line_and_the_cause(case, folder):
    name, text, line, cause = REFUSED[case]

    with pytest.raises(InputError) as refusal:
        read(name, text)

    assert str(refusal.value) == f"{name}, line {line}: {cause}"


def test_a_separator_that_is_given_settles_a_doubt(folder):
    assert read("a.csv", "1,5;2\n", separator=";") == [("1,5", "2")]


def test_a_run_is_told_the_first_pair_and_where_the_header_was(file_of):
    def notes(text):
        return list(PairFile(file_of(text)).notes(Seq2SeqConfig()))

    assert notes("1+1=2\n") == ["first pair, as read: '1+1' -> '2'"]
    assert notes("\nq\ta\n1+1\t2\n") == ["first pair, as read: '1+1' -> '2', below the column names on line 2"]


def test_each_pair_keeps_its_line_when_a_total_is_dropped(file_of):
    assert list(PairFile(file_of("1+1=2\n\n1+2=3\n1+3=4\nTotal=9\n")).lines) == [1, 3, 4]
