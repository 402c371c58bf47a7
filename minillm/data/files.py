"""Reading users' texts. What is ambiguous is refused, with the file, the line and the cause."""

import re
import unicodedata
from collections.abc import Iterator
from io import TextIOWrapper
from pathlib import Path
from typing import BinaryIO

from ..errors import MAX_FILE_BYTES, InputError
from .tokenizer import Tokenizer

_PIECE = 1 << 16


def read_text(path: str | Path) -> str:
    _require_small(Path(path).stat().st_size, path)
    with open(path, "rb") as file:
        return decode_text(file, path)


def read_scorable(path: str | Path, tokenizer: Tokenizer) -> tuple[str, int]:
    """The text without the characters that the vocabulary lacks, and how many those were."""
    text, unknown = read_text(path), re.compile(f"[^{re.escape(tokenizer.characters)}]+")
    known = unknown.sub("", text)
    if 2 * len(known) <= len(text) and (found := unknown.search(text)):
        cause = f"the character {found[0][0]!r} is not in the vocabulary, and nor is half of the text"
        raise InputError(f"{path}, line {_line_of(found)}: {cause}")
    if len(known) < 2:
        raise InputError(f"{path}: too little text to score")
    return known, len(text) - len(known)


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


def lines_of(text: str) -> Iterator[str]:
    """Each with its line end. Unlike `splitlines`, this makes no list."""
    for found in re.finditer(".*\n|.+", text):
        yield found[0].removeprefix("\ufeff")  # joined files keep their byte-order marks


def numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    """The lines that are not blank."""
    return ((number, line.rstrip("\n")) for number, line in enumerate(lines_of(text), start=1) if line.strip())


def _require_small(size: int, name: str | Path) -> None:
    if size > MAX_FILE_BYTES:
        raise InputError(f"{name}: larger than the limit of {MAX_FILE_BYTES // 10**6} MB")


def _line_of(found: re.Match[str]) -> int:
    return found.string.count("\n", 0, found.start()) + 1
