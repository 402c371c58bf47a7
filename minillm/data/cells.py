"""Cuts a file into rows of cells: at a spreadsheet's delimiter, or at a sign such as = between two sides."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from ..errors import MAX_PAIR_LENGTH, InputError
from .files import lines_of

Row = tuple[int, list[str]]  # a line number, and the cells that start on that line
SAMPLE = 200  # rows from which a file's form is judged
DELIMITERS = ("\t", ",", ";", "|")
SIGNS = ("==>", "=>", "==", "=", "＝", "-->", "->", "→", "⇒")
# The lines that Excel and Anki put above the data.
_PREAMBLE = re.compile(r"(?:(?:sep=.|#(?:separator|html|tags|columns|notetype|deck|\w+ column):.*)\n)*")
_FORMULA = re.compile(r"=\$?[A-Z]+[(\d$]")


class Cells:
    """Iterates over the rows that are not blank. An error's message starts with its line."""

    def __init__(self, text: str, suffix: str, separator: str | None) -> None:
        self.text = _PREAMBLE.sub(lambda found: "\n" * found[0].count("\n"), text, count=1)
        self.is_csv, self.is_sheet = suffix == ".csv", suffix in (".csv", ".tsv")
        if too_long := re.search(f"^.{{{MAX_PAIR_LENGTH + 1},}}", self.text, re.MULTILINE):
            line, size = self.text.count("\n", 0, too_long.start()) + 1, len(too_long[0])
            raise InputError(f"line {line}: the line has {size:,} characters, but at most {MAX_PAIR_LENGTH:,} fit")
        self.delimiter = separator if separator in DELIMITERS else self._likeliest_delimiter()
        self.is_quoted = self.is_csv or _is_quoted(self.text, self.delimiter)
        self.sign = None if separator in DELIMITERS else separator or self._sign()
        self.separator = self.sign or self.delimiter

    def __iter__(self) -> Iterator[Row]:
        for number, cells in self._rows(self.delimiter, self.is_quoted, padded=not self.sign):
            if self.sign:
                cells = self._line(cells).split(self.sign)
            yield number, [cell.strip() for cell in cells]

    def _line(self, cells: list[str]) -> str:
        """As it was typed, but for quotes and empty columns."""
        return self.delimiter.join(cells).strip(self.delimiter)

    def _rows(self, delimiter: str, quoted: bool, padded: bool = True) -> Iterator[Row]:
        quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
        lines = lines_of(self.text)
        reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=padded, strict=True)
        number = 1
        try:
            for cells in reader:
                if any(map(str.strip, cells)):
                    yield number, cells
                number = reader.line_num + 1
        except csv.Error:
            raise InputError(f'line {number}: a quoted cell is not closed; inside one, write " as ""') from None

    def _sample(self, delimiter: str, quoted: bool) -> list[list[str]]:
        return [cells for _, cells in islice(self._rows(delimiter, quoted), SAMPLE)]

    def _likeliest_delimiter(self) -> str:
        """The one that cuts the most rows alike. In plain text that has a sign, only a tab is one."""
        lines = list(islice(filter(str.strip, lines_of(self.text)), SAMPLE))
        if not self.is_csv and _likeliest_sign(lines) and not all(re.search("=[,;]", line) for line in lines):
            return "\t"
        merits = {delimiter: self._merit(delimiter) for delimiter in DELIMITERS}
        best = max(DELIMITERS, key=merits.__getitem__)
        if best == "," and merits[","] == merits[";"] and merits[","][0]:
            raise InputError("line 1: either ',' or ';' could part the cells; say which with --separator")
        share, _, rows_cut, _ = merits[best]
        if not self.is_csv and (merits["\t"][0] or not share):
            return "\t"
        return best if rows_cut else ","

    def _merit(self, delimiter: str) -> tuple[float, bool, int, bool]:
        """The share of rows that it cuts alike; whether in two; how many it cuts at all; whether it explains quotes."""
        quoted = self.is_csv or _is_quoted(self.text, delimiter)
        try:
            rows = self._sample(delimiter, quoted)
        except InputError:
            return 0, False, 0, False
        width, count = _usual_width(rows)
        cut = sum(len(cells) > 1 for cells in rows)
        return (count / len(rows) if width > 1 else 0), width == 2, cut, quoted

    def _sign(self) -> str | None:
        """None if the delimiter already parts the two sides."""
        rows = self._sample(self.delimiter, self.is_quoted)
        if _usual_width(rows)[0] > 1:
            seconds = [_filled(cells)[1] for cells in rows if len(_filled(cells)) > 1]
            only_lines_up = all(cell.startswith("=") and not _FORMULA.match(cell) for cell in seconds)
            if self.is_sheet or not only_lines_up or set(seconds) == {"="}:
                return None
        lines = [self.delimiter.join(cells) for cells in rows]
        return _likeliest_sign(lines) or (None if any(self.delimiter in line for line in lines) else "=")


def _likeliest_sign(lines: list[str]) -> str | None:
    """The one that parts most of the lines in two, or else any that most of them hold."""
    counts = {sign: sum(len(_filled(line.split(sign))) == 2 for line in lines) for sign in SIGNS}
    best = max(SIGNS, key=counts.__getitem__)
    if counts[best] and 2 * counts[best] >= len(lines):
        return best
    return "=" if 2 * sum("=" in line for line in lines) >= len(lines) else None


def _filled(cells: Iterable[str]) -> list[str]:
    return [cell.strip() for cell in cells if cell.strip()]


def _usual_width(rows: list[list[str]]) -> tuple[int, int]:
    """The commonest number of filled cells, and how many rows have it."""
    return next(iter(Counter(len(_filled(cells)) for cells in rows).most_common(1)), (0, 0))


def _is_quoted(text: str, delimiter: str) -> bool:
    """Whether a spreadsheet wrote the quotes. It never leaves one bare, and adds needless ones to all text or none."""
    if '"' not in text:
        return False
    needless, bare = set(), set()  # columns
    typed = csv.reader(lines_of(text), delimiter=delimiter, quoting=csv.QUOTE_NONE)
    for cells in typed:
        for column, cell in enumerate(cells):
            if '"' in cell.strip()[1:-1].replace('""', ""):
                return False
            if re.fullmatch(r'"[^",;\s]([^",;]*[^",;\s])?"', cell):
                needless.add(column)
            elif typed.line_num > 1 and '"' not in cell and any(map(str.isalpha, cell)):
                bare.add(column)
    try:
        rows = csv.reader(lines_of(text), delimiter=delimiter, strict=True)
        swallows_lines = any(
            "\n" in cell and (delimiter in cell or len(cells) == 1) for cells in rows for cell in cells
        )
    except csv.Error:
        return False
    return not swallows_lines and not needless & bare
