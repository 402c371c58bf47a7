"""Judges how a script scores its model between steps."""

import ast
import re
from collections.abc import Iterator
from itertools import pairwise

from ...probe import guesses
from ...probe.script.alignment import Alignment
from ...probe.script.evaluations import Evaluation
from ...probe.script.program import Program
from ...probe.script.run import Run
from ...probe.script.scoring import UNSCORED
from ...probe.script.tallies import Tally
from ...probe.script.texts import calls, functions
from . import batches, states


def _shown(call: ast.Call) -> Iterator[tuple[str, str]]:
    """Each value in its f-strings, after the text before it."""
    for string in (node for node in ast.walk(call) if isinstance(node, ast.JoinedStr)):
        for label, field in pairwise(string.values):
            if isinstance(label, ast.Constant) and isinstance(field, ast.FormattedValue):
                yield str(label.value).lower(), ast.unparse(field.value)


def score_printed_twice() -> str | None:
    """Where one value is printed as the training score and as the held-out one."""
    for place, call in calls():
        shown = list(_shown(call))
        others = {value for label, value in shown if "train" not in label and guesses.HELD_OUT_SCORE.search(label)}
        if any("train" in label and value in others for label, value in shown):
            return place
    return None


def _aligned(run: Run) -> list[tuple[Evaluation, Alignment]]:
    """Only of a model that reads its rows at once: beside one that goes step by step, a source may look like them."""
    if not run.alignments or len(run.alignments[0].read) > 1:
        return []
    return [(each, each.alignment) for each in run.evaluations.seen if each.alignment]


def unshifted(run: Run) -> Evaluation | None:
    """Labels that are their own inputs. Without a decoder's ids, a copying task has such too."""
    has_a_source = any(batch.scoring.heads and Program(batch).source is not None for batch in run.batches)
    found = (each for each, rows in _aligned(run) if rows.fits(0) and not rows.fits(1))
    return None if has_a_source else next(found, None)


def scored_padding(run: Run) -> tuple[Evaluation, int] | None:
    """Only an id that training leaves out."""
    seen = [(each, rows) for each, rows in _aligned(run) if each.is_reduced]
    pad = batches.scored_padding([rows for _, rows in seen])
    is_left_out = pad is not None and any(pad in rows.ignored for rows in run.alignments)
    return (seen[0][0], pad) if pad is not None and is_left_out else None


def misplaced_state(run: Run) -> Evaluation | None:
    pairs = pairwise(_aligned(run))
    carried = [(b, states.continues(before, after)) for (a, before), (b, after) in pairs if b.goes_on_from(a)]
    return carried[0][0] if carried and not any(continues for _, continues in carried) else None


def toss_for_teacher_forcing(run: Run) -> str | None:
    return next((each.toss for each in run.evaluations.seen if each.toss), run.readings.toss)


def _divisor_of_a_distance(function: ast.FunctionDef) -> Iterator[tuple[ast.BinOp, str]]:
    """Each division of an edit distance by a length, and what that is the length of, traced one assignment back."""
    assigned = {ast.unparse(n.targets[0]): ast.unparse(n.value) for n in ast.walk(function) if type(n) is ast.Assign}
    for node in ast.walk(function):
        match node:
            case ast.BinOp(distance, ast.Div(), ast.Call(ast.Name("len"), [ast.Name(name)])):
                if guesses.EDIT_DISTANCE.search(assigned.get(ast.unparse(distance), ast.unparse(distance))):
                    yield node, f"{name} {assigned.get(name, '')}"


def error_rates() -> Iterator[tuple[str, bool]]:
    """The place of each, and whether it is divided by the length of the prediction."""
    for file, function in functions():
        parameters = [each.arg for each in function.args.args if each.arg != "self"]
        for division, divisor in _divisor_of_a_distance(function):
            callers = (call for _, call in calls() if ast.unparse(call.func).endswith(function.name))
            given = (pair for call in callers for pair in zip(parameters, call.args, strict=False))
            names = [divisor, *(ast.unparse(value) for name, value in given if re.search(rf"\b{name}\b", divisor))]
            is_a_guess = any(map(guesses.OWN_GUESS.search, names)) and not any(map(guesses.TRUTH.search, names))
            yield f"{file}:{division.lineno}", is_a_guess


def accuracies(run: Run) -> Iterator[tuple[str | None, int | None]]:
    """The place of each, and the padding that it counts. A sum of hits holds none that the model was never taught."""
    taught = batches.scored_padding(run.alignments)
    left_out = (id for rows in run.alignments for id in rows.ignored[:, -1].tolist() if id != UNSCORED)
    pad = next(left_out, None) if taught is None else taught
    for place, (tally, labels) in run.tallies.seen.items():
        yield place, pad if pad in labels and (taught is not None or tally != Tally("eq", "sum")) else None
