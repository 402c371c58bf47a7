"""Foresees, from its first two slices, how much of its data a training loop reaches."""

import ast
import re
from collections.abc import Iterator

from torch import Tensor

from ...probe import guesses
from ...probe.operations import Operation
from ...probe.script.editing import may_skip
from ...probe.script.run import Batch, Run
from ...probe.script.texts import loops_in, training_loops
from ...probe.script.variables import lines_matching

FEWEST_UNREAD = 64  # places: a toy's text ends in the middle of its third window


def _innermost(loop: ast.For | ast.While, line: int) -> ast.For | ast.While | None:
    if not loop.lineno <= line <= (loop.end_lineno or 0):
        return None
    return next(filter(None, (_innermost(inner, line) for inner in loops_in(loop))), loop)


def _is_meant_for_all(loop: ast.AST | None) -> bool:
    """Whether its range comes from a length, unlike a number of steps or the training set's share."""
    if not isinstance(loop, ast.For) or may_skip(loop):
        return False
    text = ast.unparse(loop.iter)
    if not text.startswith("range(") or re.search(r"\d\.\d|min\(|train_size|split", text):
        return False
    counts = (rf"\b{name} = (?!min\()[^/]*({guesses.MEASUREMENT}).*//" for name in re.findall(r"\w+", text))
    return bool(re.search(guesses.MEASUREMENT, text)) or any(map(lines_matching, counts))


def _is_inside(place: str | None, file: str, loop: ast.stmt) -> bool:
    return place in [f"{file}:{line}" for line in range(loop.lineno, loop.end_lineno or 0)]


def _slices(batch: Batch) -> Iterator[tuple[Operation, int, range]]:
    """Of data: the operation, the axis and the places."""
    for op in batch.operations:
        if op.name == "getitem" and isinstance(data := op.args[0], Tensor) and not data.requires_grad:
            parts = op.args[1] if isinstance(op.args[1], tuple) else (op.args[1],)
            if all(isinstance(part, slice) for part in parts):
                yield from ((op, axis, range(data.size(axis))[part]) for axis, part in enumerate(parts))


def short_epoch(run: Run) -> tuple[Operation, float] | None:
    """The slice, and the share of its tensor that it will have reached when its loop ends."""
    file, _, line = (run.line or ":0").rpartition(":")
    loops = (_innermost(loop, int(line)) for name, loop in training_loops() if name == file)
    if not run.batches or not (loop := next(filter(_is_meant_for_all, loops), None)):
        return None
    rounds = run.batches[0].rounds.get(f"{file}:{loop.lineno}", 0)
    seconds = (each for batch in run.batches[1:2] for each in _slices(batch))
    later = {(id(op.args[0]), op.location, axis): places.start for op, axis, places in seconds}
    for op, axis, places in _slices(run.batches[0]):
        # Of a large model only one batch is kept. Then a slice that is made in the loop is taken to move by its width.
        guess = len(places) if len(run.batches) == 1 and _is_inside(op.location, file, loop) else 0
        stride = later.get((id(op.args[0]), op.location, axis), guess)
        size, reach = op.args[0].size(axis), places.stop + (rounds - 1) * stride
        if rounds > 1 and stride > 0 == places.start and reach < min(guesses.LEAST_READ * size, size - FEWEST_UNREAD):
            return op, reach / size
    return None
