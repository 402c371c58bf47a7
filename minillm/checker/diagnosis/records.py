"""Judges the means that a script reports, and the weights that it means to keep."""

import ast
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from ...probe import guesses
from ...probe.script.books import Mean, Snapshot, Total
from ...probe.script.built import Load
from ...probe.script.editing import assigned_in
from ...probe.script.run import Run
from ...probe.script.texts import loops_in, nodes, training_loops
from ...probe.script.variables import lines_matching
from ..law import Doubtful


def _suits(divisor: float, total: Total, terms: float) -> bool:
    """A count may be one off, as an index is."""
    each = total.worth / total.terms
    return each * (terms - 1) / guesses.SLACK - 1 <= divisor <= each * (terms + 1) * guesses.SLACK + 1


def _has_a_counter(mean: Mean) -> bool:
    """It may also count in a way that no assignment shows, as a list's length does."""
    is_assigned = not set(mean.division.names).isdisjoint(mean.total.loop.counters)
    return is_assigned or abs(mean.divisor - mean.total.worth) < 0.01


def terms_in_a_whole_run(mean: Mean) -> float | None:
    """Loops are ended early here, and periodic branches are taken early. Only a counter follows that."""
    total, loop = mean.total, mean.division.loop
    if _has_a_counter(mean):
        return total.terms
    if loop == total.loop.place:
        return None if total.loop.may_skip else mean.period
    if loop == total.loop.outer:
        return total.rounds
    counts_only_batches = total.loop.trains and mean.divisor == total.outer_rounds  # each is trained on in chunks
    return total.rounds * mean.divisor if counts_only_batches and total.rounds else None


def doubt_about(mean: Mean, terms: float) -> Doubtful | None:
    total, division = mean.total, mean.division
    spans_laps = total.laps > 1 and division.loop == total.loop.outer
    if _suits(mean.divisor, total, terms):
        piles_up = spans_laps or (division.loop == total.loop.place and not division.is_followed_by_a_reset)
        if piles_up and not _has_a_counter(mean):
            cause = "it is not set to 0 again."
            return Doubtful("the total still holds the losses of the mean before", division.place, cause=cause)
    elif not spans_laps:
        worth = total.worth / total.terms * terms
        message = f"a total worth {worth:,.6g} mean losses is divided by {mean.divisor:,.6g}"
        cause = "the count is of rows, tokens or another loader, or the losses were scaled for accumulation."
        return Doubtful(message, division.place, cause=cause)
    return None


def means_of_all_epochs() -> Iterator[tuple[str, str]]:
    """Lists that get each batch's loss and are never emptied, and where each epoch takes their mean."""
    for file, epochs in training_loops():
        for batches in loops_in(epochs):
            later = [node for node in epochs.body if node.lineno > (batches.end_lineno or 0)]
            for name in set(re.findall(r"([\w.]+)\.append\(\w*loss", ast.unparse(batches))):
                if name not in assigned_in(epochs) and not re.search(rf"{name}(\.clear|\[:\])", ast.unparse(epochs)):
                    means = (n for n in later if re.search(rf"(mean|average)\((\w+\.\w+\()?{name}\)", ast.unparse(n)))
                    yield from ((name, f"{file}:{node.lineno}") for node in means)


def overwritten_totals() -> Iterator[tuple[str, str]]:
    """Totals that start afresh in each round of a loop, and are then divided by its length."""
    for file, node in nodes():
        body: Any = getattr(node, "body", None)
        for place, loop in enumerate(body) if isinstance(body, list) else ():
            for line in loop.body if isinstance(loop, ast.For) else ():
                name = ast.unparse(line.targets[0]) if isinstance(line, ast.Assign) else ""
                if guesses.TOTAL.fullmatch(name) and ast.unparse(line).count(name) == 1:
                    means = re.findall(rf"\b{name} / len\(([\w.]+)\)", ast.unparse(body[place + 1 :]))
                    if set(means) & set(re.findall(r"[\w.]+", ast.unparse(loop.iter))):
                        yield name, f"{file}:{line.lineno}"


def unbeatable_bests() -> Iterator[tuple[str, str]]:
    """Lowest losses that start at 0, and highest scores that start at infinity."""
    for _, node in nodes():
        match node:
            case ast.If(test) if found := re.search(r"\w ([<>])=? ([\w.]*best\w*)\b(?!\[)", ast.unparse(test)):
                sign, name = found.groups()
                start = r"0\.?0?" if sign == "<" else r"(float\(.inf.\)|\w+\.inf)"
                starts = lines_matching(rf"(?<![\w.]){re.escape(name)} ?= ?{start}\s*$")
                is_set_only_here = name in assigned_in(node) and len(lines_matching(rf"\b{name} ?=[^=]")) == 2
                if is_set_only_here and " or " not in ast.unparse(test):  # as in `epoch == 0 or loss < best`
                    yield from ((name, place) for place in starts[:1])


def _is_read_after(name: str, place: str) -> bool:
    outside_strings = r"""^([^'"]|'[^']*'|"[^"]*")*"""
    return bool(lines_matching(rf"{outside_strings}(?<![\w.]){re.escape(name)}\b(?!\s*=[^=])", after=place))


def live_snapshots(run: Run) -> Iterator[Snapshot]:
    """One that is only saved to a file, there and then, needs no copy."""
    return (each for each, is_live in run.books.snapshots.items() if is_live and _is_read_after(each.name, each.end))


def overwritten_loads(run: Run) -> Iterator[tuple[Load, Load]]:
    """Two checkpoints that go into one model, which is then used by the name that it got for the first."""
    named = [load for load in run.loads if load.scope.get(load.name) is load.module]
    for first, second in pairwise(named):
        if first.module is second.module and first.name != second.name and _is_read_after(first.name, second.place):
            yield first, second
