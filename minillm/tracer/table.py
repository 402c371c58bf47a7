"""Lays a trace out as plain text."""

import io
import linecache
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import PurePath

import torch
from rich.cells import cell_len
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text
from torch import Tensor

from ..probe.guesses import MASKED
from .frames import Entry, Shape
lazy from .trace import Trace

LONGEST_MASK = 76


def table(trace: Trace) -> str:
    """As wide as the terminal, or 80 columns where there is none."""
    repeats = _repeats(trace)
    legend = ", ".join(f"{letter} {meaning}" for letter, (meaning, _) in trace.legend.items())
    notes = [f"Axes: {legend}."] if legend else []
    for model in dict.fromkeys(repeats.values()):
        first, *rest = (path for path, like in repeats.items() if like == model)
        notes.append(f"Not shown, and like {model}: {first}{f' to {rest[-1]}' if rest else ''}.")
    weights = f"{trace.parameters:,} parameters, {trace.trainable:,} trainable, {trace.bytes / 1e6:,.3f} MB"
    console = Console(
        file=(text := io.StringIO()), width=max(40, shutil.get_terminal_size().columns), color_system=None
    )
    for part in [
        [Text(note) for note in notes],
        _sections(list(_tensors(trace, repeats)), console.width),
        _sections(list(_weights(trace, repeats)), console.width),
        _sections(list(_modules(trace, repeats)), console.width, numbers=(1, 2)),
        [Text(weights), Text(f"{trace.flops:,} FLOPs")],
    ]:
        for renderable in [*part, ""]:
            console.print(renderable)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines()).strip()


def values_of(tensor: Tensor) -> str:
    """A mask gets a character a cell and a line a row. torch would wrap its rows, and the triangle would be lost."""
    tensor = tensor.detach().cpu()
    if tensor.dim() < 2 or min(tensor.shape[-2:]) < 2 or tensor.is_complex() or len(levels := tensor.unique()) != 2:
        return str(tensor)
    (low, high), grids = levels.tolist(), tensor.reshape(-1, *tensor.shape[-2:])
    is_additive = high == 0 and low < MASKED
    if not (is_additive or (low, high) == (0, 1)) or (tensor.dtype == torch.int64 and grids.size(1) != grids.size(2)):
        return str(tensor)
    shown = grids[:1] if (grids == grids[0]).all() else grids
    gap = " " if 2 * grids.size(2) <= shutil.get_terminal_size().columns else ""
    cells = shown[:LONGEST_MASK, :LONGEST_MASK, :LONGEST_MASK].tolist()
    pictures = ["\n".join(gap.join("#" if cell else "." for cell in row) for row in grid) for grid in cells]
    notes = [f"# is {low or high}", f". is {False if tensor.dtype == torch.bool else 0}"]
    notes += [f"all {len(grids)} are alike"] if len(shown) == 1 < len(grids) else []
    notes += [f"only the first {LONGEST_MASK} of each axis"] if max(shown.shape) > LONGEST_MASK else []
    return "\n".join([", ".join(notes), "\n\n".join(pictures)])


def _sections(rows: list[list[str]], width: int, numbers: tuple[int, ...] = ()) -> Iterator[RenderableType]:
    """A row of one cell is a heading. The tables between the headings share their columns' widths."""
    columns = list(zip(*(row for row in rows if len(row) > 1), strict=True))
    widths = [
        min(max(map(cell_len, column)), width // 2 if len(columns) == 2 else width * 3 // 10) for column in columns[:-1]
    ]
    for is_heading, section in groupby(rows, lambda row: len(row) == 1):
        if is_heading:
            yield from (Text(heading, overflow="fold") for (heading,) in section)
            continue
        grid = Table.grid(padding=(0, 2))
        for column, size in enumerate([*widths, None]):
            grid.add_column(width=size, justify="right" if column in numbers else "left", overflow="fold")
        for row in section:
            grid.add_row(*map(Text, row))
        yield grid


def _parent(path: str) -> str:
    return path.rpartition(".")[0]


def _lineage(path: str) -> Iterator[str]:
    while path:
        yield path
        path = _parent(path)


def _hidden(path: str, repeats: dict[str, str]) -> bool:
    return any(each in repeats for each in _lineage(path))


def _repeats(trace: Trace) -> dict[str, str]:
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


def _tensors(trace: Trace, repeats: dict[str, str]) -> Iterator[list[str]]:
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


def _weights(trace: Trace, repeats: dict[str, str]) -> Iterator[list[str]]:
    yield ["Weight", "Shape"]
    owners: dict[int, str] = {}
    for name, entry in trace.entries.items():
        if entry.kind == "weight" and not _hidden(name, repeats):
            owner = owners.setdefault(id(entry.tensor), name)
            yield [name, trace.shape(name) + ("" if owner == name else f", tied to {owner}")]


def _modules(trace: Trace, repeats: dict[str, str]) -> Iterator[list[str]]:
    yield ["Module", "Parameters", "FLOPs", "In -> out"]
    for path, module in trace.modules.items():
        if not _hidden(path, repeats):
            depth = len(list(_lineage(path)))
            name = f"{' ' * depth}{path.rpartition('.')[2]} {module.kind}" if path else module.kind
            sizes = f"{_sizes(module.inputs)} -> {_sizes(module.outputs)}" if module.outputs else ""
            yield [name, f"{module.parameters:,}", f"{module.flops:,}", sizes]


def _sizes(shapes: Iterable[Shape]) -> str:
    return " ".join(str(list(shape)).replace(" ", "") for shape in shapes)
