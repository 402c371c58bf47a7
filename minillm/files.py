"""Reading users' files. What is ambiguous is refused, with the file, the line and the cause."""

import re
import unicodedata
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from io import TextIOWrapper
from pathlib import Path
from typing import Any, BinaryIO

from .data import Pair
from .limits import MAX_FILE_BYTES, MAX_PAIR_LENGTH, InputError, require_length
from .seq2seq import Seq2SeqConfig
from .tokenizer import Tokenizer

_PIECE = 1 << 16
_TITLES = {
    *[("question", "answer"), ("input", "output"), ("source", "target"), ("src", "tgt"), ("prompt", "completion")],
    *[("prompt", "response"), ("问题", "答案"), ("题目", "答案"), ("算式", "答案"), ("输入", "输出")],
}


def read_text(path: str | Path, tokenizer: Tokenizer | None = None) -> str:
    """A whole text. With `tokenizer` it is one to be scored, so it needs two characters, and all must be known."""
    _require_small(Path(path).stat().st_size, path)
    with open(path, "rb") as file:
        text = decode_text(file, path)
    if tokenizer and (found := re.search(f"[^{re.escape(tokenizer.characters)}]", text)):
        raise InputError(f"{path}, line {_line_of(found)}: the character {found[0]!r} is not in the vocabulary")
    if tokenizer and len(text) < 2:
        raise InputError(f"{path}: too little text to score")
    return text


def decode_text(stream: BinaryIO, name: str | Path) -> str:
    """UTF-8, without a byte-order mark, with plain line ends, and with each accent joined to its letter."""
    pieces, length = [], 0
    with TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape") as file:
        while piece := file.read(_PIECE) + file.readline(_PIECE):
            _require_small(length := length + len(piece), name)  # a pipe has no size to check first
            pieces.append(unicodedata.normalize("NFC", piece))
    text = "".join(pieces)
    # Bytes that are not UTF-8 have become surrogates, and UTF-16 is full of zeros.
    if found := re.search("[\0\udc80-\udcff]", text):
        raise InputError(f"{name}, line {_line_of(found)}: not UTF-8 text; save it with the encoding UTF-8")
    return text


class PairFile(Sequence[Pair]):
    """The `question=answer` lines of a file, held as one string: a list of pairs would be 15 times the file's size."""

    def __init__(self, path: str | Path, separator: str | None = None) -> None:
        self.path, self.separator = path, separator or ""
        self.cuts, self.lines = array("I", [0]), array("I")
        joined = bytearray()
        for number, line in numbered_lines(read_text(path)):
            try:
                for side in self._split(line):
                    joined += side.encode()
                    self.cuts.append(self.cuts[-1] + len(side))
            except InputError as error:
                raise InputError(f"{path}, line {number}: {error}") from None
            self.lines.append(number)
        self.text = joined.decode()
        if not self:
            raise InputError(f"{path}: the file holds no pairs")
        if self._starts_with_title():
            raise InputError(f"{path}, line {self.lines[0]}: looks like a title row; delete it, or move it down if not")

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, row: Any) -> Any:
        start, middle, end = self.cuts[2 * row], self.cuts[2 * row + 1], self.cuts[2 * row + 2]
        return self.text[start:middle], self.text[middle:end]

    def require_fit(self, tokenizer: Tokenizer, config: Seq2SeqConfig) -> None:
        """Refuses a pair that a model with this vocabulary and these lengths could not read or write."""
        for number, (question, answer) in zip(self.lines, self, strict=True):
            try:
                tokenizer.encode(question + answer)
                require_length("question", question, config.source_length)
                require_length("answer", answer, config.target_length)
            except InputError as error:
                raise InputError(f"{self.path}, line {number}: {error}") from None

    def _split(self, line: str) -> Pair:
        require_length("line", line, MAX_PAIR_LENGTH)
        if not self.separator:  # the first line decides; beside a tab, "=" is text, unless the tab only lines it up
            self.separator = "=" if "=" in line and ("\t" not in line.strip() or re.search(r"\t *=", line)) else "\t"
            if self.separator not in line:
                raise InputError(f"no '=' or tab in {line[:40]!r}; delete a title row, or give --separator")
            if re.fullmatch(r'".*"\t".*"', line):
                raise InputError("both sides are in quotes; remove them, or give --separator to keep them as text")
        question, found, rest = line.partition(self.separator)
        question, answer = question.strip(), rest.strip()
        if not found:
            raise InputError(f"no {self.separator!r} between question and answer in {line[:40]!r}")
        if not question or not answer:
            raise InputError(f"the {'answer' if question else 'question'} is empty")
        if self.separator in answer:
            raise InputError(f"more than one {self.separator!r}; use a separator that neither side contains")
        return question, answer

    def _starts_with_title(self) -> bool:
        """Two usual column names, or characters of its own in a file where no other character is rare."""
        question, answer = self[0]
        rest = self.text[self.cuts[2] :]
        if (question.lower().removesuffix("s"), answer.lower().removesuffix("s")) in _TITLES:
            return True
        own = all(any(c.isalpha() and c not in rest for c in side) for side in (question, answer))
        return own and len(self) > 10 and min(Counter(rest).values()) > 2


def numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    """The lines that are not blank. Unlike `splitlines`, this makes no list."""
    for number, found in enumerate(re.finditer(".*\n?", text), start=1):
        line = found[0].rstrip("\n").removeprefix("\ufeff")  # joined files keep their byte-order marks
        if line.strip():
            yield number, line


def _require_small(size: int, name: str | Path) -> None:
    if size > MAX_FILE_BYTES:
        raise InputError(f"{name}: larger than the limit of {MAX_FILE_BYTES // 10**6} MB")


def _line_of(found: re.Match[str]) -> int:
    return found.string.count("\n", 0, found.start()) + 1
