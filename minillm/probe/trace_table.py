"""Lays a trace out as plain text."""

import linecache
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import PurePath
from typing import TYPE_CHECKING

from rich.cells import cell_len, set_cell_size

from .trace_frames import Entry, Shape

if TYPE_CHECKING:
    from .trace import Trace

WIDTH = 80


def table(trace: "Trace") -> str:
    repeats = _repeats(trace)
    legend = ", ".join(f"{letter} {meaning}" for letter, (meaning, _) in trace.legend.items())
    notes = [f"Axes: {legend}." if legend else ""]
    for model in dict.fromkeys(repeats.values()):
        first, *rest = (path for path, like in repeats.items() if like == model)
        notes.append(f"Not shown, and like {model}: {first}{f' to {rest[-1]}' if rest else ''}.")
    weights = f"{trace.parameters:,} parameters, {trace.trainable:,} trainable, {trace.bytes / 1e6:,.3f} MB"
    parts = [
        [line.strip() for note in notes for line in _wrap(note, WIDTH, after=",:")],
        _columns(list(_tensors(trace, repeats)), "<<", widest=19),
        _columns(list(_weights(trace, repeats)), "<", widest=50),
        _columns(list(_modules(trace, repeats)), "<>>", widest=32),
        [weights, f"{trace.flops:,} FLOPs"],
    ]
    return "\n\n".join("\n".join(part) for part in parts if part)


def _parent(path: str) -> str:
    return path.rpartition(".")[0]


def _lineage(path: str) -> Iterator[str]:
    while path:
        yield path
        path = _parent(path)


def _hidden(path: str, repeats: dict[str, str]) -> bool:
    return any(each in repeats for each in _lineage(path))


def _repeats(trace: "Trace") -> dict[str, str]:
    """Each numbered module that would print just as the one before it, and the first of those."""
    looks = defaultdict[str, list](list)
    for name, entry in trace.entries.items():
        for path in _lineage(name if entry.kind == "weight" else entry.module):
            looks[path].append((name.removeprefix(path), trace.shape(name), entry.line))
    for name, summary in trace.modules.items():
        for path in _lineage(name):
            looks[path].append(summary)
    repeats: dict[str, str] = {}
    for path in trace.modules:
        number = path.rpartition(".")[2]
        if number.isdecimal() and not _hidden(path, repeats):
            before = f"{path.removesuffix(number)}{int(number) - 1}"
            if looks[path] == looks[before]:
                repeats[path] = repeats.get(before, before)
    return repeats


def _tensors(trace: "Trace", repeats: dict[str, str]) -> Iterator[list[str]]:
    entries = [entry for entry in trace.entries.values() if entry.kind != "weight"]
    # A module's output needs no row of its own if the same line gives it to a variable.
    variables = {(id(entry.tensor), entry.code, entry.line) for entry in entries if entry.kind == "variable"}
    shown: dict[tuple, Entry] = {}
    for entry in entries:
        is_output = entry.kind == "output"
        path = entry.site[0].partition("[")[0] if is_output else entry.module
        if not (_hidden(path, repeats) or (is_output and (id(entry.tensor), entry.code, entry.line) in variables)):
            shown.setdefault((entry.site, trace.shape(entry.name)), entry)  # a loop is shown once

    yield ["Tensor", "Shape", "Source"]
    for (module, code), section in groupby(shown.values(), lambda entry: (entry.module, entry.code)):
        if code:
            yield [f"{module and module + ': '}{code.co_name} in {PurePath(code.co_filename).name}"]
        for line, on_line in groupby(section, lambda entry: entry.line):
            source = _source(code.co_filename, line) if code else ""
            for entry in on_line:
                name = "  " + entry.name.removeprefix(f"{module}.") if code else entry.name
                yield [name, trace.shape(entry.name) or f"= {entry.tensor.item():.5g}", source]
                source = ""


def _source(file: str, line: int) -> str:
    return f"{line:3} " + " ".join(linecache.getline(file, line).partition(" #")[0].split())


def _weights(trace: "Trace", repeats: dict[str, str]) -> Iterator[list[str]]:
    yield ["Weight", "Shape"]
    owners: dict[int, str] = {}
    for name, entry in trace.entries.items():
        if entry.kind == "weight" and not _hidden(name, repeats):
            owner = owners.setdefault(id(entry.tensor), name)
            yield [name, trace.shape(name) + ("" if owner == name else f", tied to {owner}")]


def _modules(trace: "Trace", repeats: dict[str, str]) -> Iterator[list[str]]:
    yield ["Module", "Parameters", "FLOPs", "In -> out"]
    for path, module in trace.modules.items():
        if not _hidden(path, repeats):
            depth = len(list(_lineage(path)))
            name = f"{' ' * depth}{path.rpartition('.')[2]} {module.kind}" if path else module.kind
            sizes = f"{_sizes(module.inputs)} -> {_sizes(module.outputs)}" if module.outputs else ""
            yield [_cut(name, 32), f"{module.parameters:,}", f"{module.flops:,}", sizes]


def _sizes(shapes: Iterable[Shape]) -> str:
    return " ".join(str(list(shape)).replace(" ", "") for shape in shapes)


def _columns(rows: list[list[str]], alignments: str, widest: int) -> list[str]:
    """A row of one cell is a heading. A cell wider than `widest` sticks out, so that it does not squeeze the rest."""
    lengths = [[cell_len(cell) for cell in row[:-1]] for row in rows if len(row) > 1]
    widths = [max(length for length in column if length <= widest) for column in zip(*lengths, strict=True)]
    lines = []
    for *cells, last in rows:
        line, end = "", 0
        for cell, width, alignment in zip(cells, widths, alignments, strict=False):
            line += " " * (end + (width - cell_len(cell)) * (alignment == ">") - cell_len(line)) + cell + "  "
            end += width + 2
        line += " " * (end - cell_len(line))
        margin = min(end, WIDTH - 32)  # the last column wraps, and starts a line lower if it must
        pieces = _wrap(last, WIDTH - margin, after=" (", indent=4) if cells else [last]
        if pieces and (not cells or cell_len(line + pieces[0]) <= WIDTH):
            line += pieces.pop(0)
        lines += [line, *(" " * margin + piece for piece in pieces)]
    return [_cut(line.rstrip(), WIDTH) for line in lines]


def _wrap(text: str, width: int, after: str, indent: int = 0) -> list[str]:
    """Breaks after one of the given characters, where it can."""
    lines = []
    while len(text) > width:
        fitting = re.match(rf".{{{indent + 1},{width - 1}}}[{after}]", text)
        end = fitting.end() if fitting else width
        lines.append(text[:end])
        text = " " * indent + text[end:].lstrip()
    return [*lines, text] if text else lines


def _cut(text: str, width: int) -> str:
    return text if cell_len(text) <= width else set_cell_size(text, width - 3) + "..."
