"""A file of questions and answers: which of its columns they are, and which of its rows are no pairs."""

import re
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from ..errors import MAX_PAIR_LENGTH, InputError, require_length
from .cells import SAMPLE, SIGNS, Cells, Row
from .files import read_text
from .layout import Layout, Pair, tidy
from .tokenizer import Tokenizer

Columns = tuple[int, int]  # of the question and of the answer, counted from 0
_QUESTIONS = (
    "question|q|input|source|src|prompt|problem|expression|equation|query|instruction|front|term|word|text|sentence"
    "|问题|题目|算式|输入|原文"
)
_ANSWERS = (
    "answer|a|output|target|tgt|trg|completion|response|reply|result|solution|sum|label|back|definition|meaning"
    "|translation|答案|回答|结果|输出|译文"
)
_LANGUAGES = (
    "english|french|german|spanish|italian|portuguese|dutch|russian|chinese|japanese|korean|arabic|hindi|turkish"
    "|polish|pinyin|eng?|fra?|deu?|es|spa|zh|cmn|ja|ru|中文|英文|汉语|英语|拼音"
)
_TOTAL = r"((grand |sub)?total|sum|合计|总计):?"
_FORMATTED = re.compile(r"-?(\d{1,3}([,.' \xa0\u202f]\d{3})+|\d+[.,]0+|\d([.,]\d+)?[eE][-+]\d+|.*[０-９].*)")


class PairFile(Sequence[Pair]):
    """The pairs are held as one string: a list of them would be 15 times the file's size."""

    def __init__(self, path: str | Path, separator: str | None = None, columns: Columns | None = None) -> None:
        self.path = path
        self.header: int | None = None  # the line of the column names, if there is one
        self.cuts, self.lines = array("I"), array("I")  # three cuts for each pair, and its line
        text, joined, end = read_text(path), bytearray(), 0
        try:
            for number, question, answer in self._pairs(Cells(text, Path(path).suffix.lower(), separator), columns):
                joined += (question + answer).encode()
                self.cuts.extend((end, end + len(question), end := end + len(question) + len(answer)))
                self.lines.append(number)
        except InputError as error:
            raise InputError(f"{path}, {error}") from None
        self.text = joined.decode()
        if not self:
            raise InputError(f"{path}: the file holds no pairs")
        if len(self) > 1 and re.fullmatch(_TOTAL, self[-1][0].lower()) and not _has_letter(self[-1][1]):
            if _has_letter(self.text[: self.cuts[-3]]):
                raise InputError(f"{path}, line {self.lines[-1]}: looks like a total; delete it, or move it up if not")
            self.text = self.text[: self.cuts[-3]]
            del self.cuts[-3:], self.lines[-1]
        if not self.header and self._first_pair_stands_out():
            raise InputError(f"{path}, line {self.lines[0]}: looks like a title row; delete it, or move it down if not")

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, row: Any) -> Any:
        start, middle, end = self.cuts[3 * row], self.cuts[3 * row + 1], self.cuts[3 * row + 2]
        return self.text[start:middle], self.text[middle:end]

    def notes(self, layout: Layout) -> Iterator[str]:
        """What lets the user see a misreading at once."""
        header = f", below the column names on line {self.header}" if self.header else ""
        yield f"first pair, as read: {tidy(self[0][0], layout)!r} -> {self[0][1]!r}{header}"
        if number := next((answer for _, answer in islice(self, 10 * SAMPLE) if _FORMATTED.fullmatch(answer)), None):
            yield f"warning: answers are learnt as written, and that includes the format of {number!r}"

    def drop_unfit(self, tokenizer: Tokenizer, layout: Layout) -> int:
        """Drops the pairs that this model could not read or write, and counts them. Half the file is too many."""
        cuts, lines, first_error = array("I"), array("I"), None
        for row, (question, answer) in enumerate(self):
            try:
                question = tidy(question, layout)
                tokenizer.encode(question + answer)
                require_length("question", question, layout.source_length)
                require_length("answer", answer, layout.target_length)
            except InputError as error:
                first_error = first_error or f"{self.path}, line {self.lines[row]}: {error}"
            else:
                cuts += self.cuts[3 * row : 3 * row + 3]
                lines.append(self.lines[row])
        dropped = len(self) - len(lines)
        if dropped >= len(lines):
            raise InputError(f"{first_error}; {dropped:,} of the {len(self):,} pairs cannot be scored")
        self.cuts, self.lines = cuts, lines
        return dropped

    def _pairs(self, table: Cells, chosen: Columns | None) -> Iterator[tuple[int, str, str]]:
        sample = list(islice(table, SAMPLE))
        self.header, names = _header_in(sample)
        skipped = self.header or 0
        rows = [cells for number, cells in sample if number > skipped]
        named = _named_columns(names)
        columns, spare = _columns_in_use(rows, chosen or named, plain=bool(table.sign))
        for number, cells in table:
            if number > skipped and cells != names:  # joined files repeat their header
                try:
                    if not (chosen or (named and len(names) > 2)):
                        _require_no_third_column(cells, {*columns, *spare}, table)
                    yield number, *_pair_in(cells, columns, table.separator)
                except InputError as error:
                    raise InputError(f"line {number}: {error}") from None

    def _first_pair_stands_out(self) -> bool:
        """Both its sides have letters of their own, in a file where no other character is rare."""
        rest = self.text[self.cuts[2] :]
        own = all(any(c.isalpha() and c not in rest for c in side) for side in self[0])
        return own and len(self) > 10 and min(Counter(rest).values()) > 2


def _header_in(sample: list[Row]) -> tuple[int | None, list[str]]:
    """Usual column names, or words above numbers. Titles, and one row of groups of columns, may come first."""
    wide = [(number, cells) for number, cells in sample[:6] if sum(map(bool, cells)) > 1]
    for number, names in wide[:2]:
        if _named_columns(names):
            return number, names
        if not all(_has_letter(name) for name in names if name):
            break
        below = [cells for later, cells in sample if later > number and cells != names]
        columns = ("".join(cells[column] for cells in below if column < len(cells)) for column in range(len(names)))
        if len(below) > 2 and any(
            name and text and not _has_letter(text) for name, text in zip(names, columns, strict=True)
        ):
            return number, names
    return None, []


def _has_letter(cell: str) -> bool:
    return any(map(str.isalpha, cell))


def _named_columns(names: list[str]) -> Columns | None:
    def named(words: str) -> list[int]:
        pattern = rf"({words})s?([ _](text|sentence|word)s?)?:?"
        return [column for column, name in enumerate(names) if re.fullmatch(pattern, name.lower())]

    questions, answers, languages = named(_QUESTIONS), named(_ANSWERS), named(_LANGUAGES)
    if len(questions) == len(answers) == 1:
        return questions[0], answers[0]
    return (languages[0], languages[1]) if len(languages) == 2 else None


def _columns_in_use(rows: list[list[str]], known: Columns | None, plain: bool) -> tuple[Columns, set[int]]:
    """The two that most rows fill, and those that hold nothing but a sign."""
    contents: dict[int, list[str]] = {}
    for cells in rows:
        for column, cell in enumerate(cells):
            contents.setdefault(column, []).extend(filter(None, [cell]))
    common = [column for column, cells in contents.items() if 2 * len(cells) > len(rows)]
    signs = {column for column in common[1:-1] if set(contents[column]) <= set(SIGNS)}
    first, second, *_ = (
        [column for column in common if column not in signs] if len(common) > 1 and not plain else (0, 1)
    )
    return known or (first, second), signs


def _require_no_third_column(cells: list[str], expected: set[int], table: Cells) -> None:
    if len(cells) > 2 or min(expected) > 0:
        for column, cell in enumerate(cells):
            if table.sign and column > 1:
                raise InputError(f"more than one {table.sign!r}; use a separator that neither side contains")
            if cell and column not in expected:
                extra = f"a third column, number {column + 1}, holds {cell[:30]!r}"
                raise InputError(f"{extra}; choose the question's and the answer's, as in --columns 1,2")


def _pair_in(cells: list[str], columns: Columns, separator: str) -> Pair:
    if len(cells) == 1:
        advice = "delete a title row, or give --separator"
        raise InputError(f"no {separator!r} between question and answer in {cells[0][:40]!r}; {advice}")
    if max(columns) >= len(cells):
        raise InputError(f"there is no column {max(columns) + 1}")
    question, answer = cells[columns[0]], cells[columns[1]]
    if not question or not answer:
        raise InputError(
            f"the {'answer' if question else 'question'} is empty; complete the line, or delete it if it is a title"
        )
    require_length("pair", question + answer, MAX_PAIR_LENGTH)  # a quoted cell may span lines
    return question, answer
