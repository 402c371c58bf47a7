"""Turns a failure into a screenful that teaches, without giving the solution away."""

import inspect
import linecache
import shutil
import textwrap
from pathlib import Path
from traceback import walk_tb

from torch import Tensor

from minillm.probe.crash import one_line

from ..support.expect import FEW, written
from ..support.ledger import claims, sentence
from .naming import name_of_mistake
from .pieces import functions_of


def lesson(trial, ids, pieces, calls):
    """`ids` are those of the trial's claims, and `calls` are those that all the piece's claims make."""
    name, failure = trial.watched.name, trial.smallest_failure()
    mistake = name_of_mistake(name, calls)
    crash = _crash_site(failure.error, pieces)
    rows = {
        "Claim": sentence(trial.test.__name__) + ".",
        "Why": " ".join(inspect.getdoc(trial.test).split("\n\n")[0].split()),
        "Input": _input(trial.watched, failure.call),
        "Result": _result(failure.error, crash),
        "Line": crash and f"{_place(*crash)}: {linecache.getline(*crash).strip()}",
        "Cause": mistake and f"This is what {mistake} gives.",
        "Tutorial": _tutorial(name, ids),
    }
    width = min(100, shutil.get_terminal_size().columns)
    lines = [
        textwrap.fill(text, width, initial_indent=f"  {label:10}", subsequent_indent=12 * " ")
        for label, text in rows.items()
        if text
    ]
    return "\n".join([f"{name}, at {_definition(pieces[name], failure.call)}", *lines])


def _input(watched, call):
    arguments = ", ".join(f"{name}={_shown(value)}" for name, value in zip(watched.names, call.arguments, strict=False))
    if not watched.is_class:
        return f"{watched.name}({arguments})"
    built = f"{watched.name}({', '.join(map(str, call.sizes))})"
    return f"{built}({arguments}){', with test weights' if call.planted else ''}" if arguments else built


def _shown(value):
    if isinstance(value, Tensor):
        return written(value) if value.numel() <= FEW else f"<{' x '.join(map(str, value.shape))}>"
    return repr(value) if isinstance(value, int | float | str | None) else f"<{type(value).__name__}>"


def _result(error, crash):
    if type(error) is AssertionError and not crash:
        return str(error).partition("\n")[0].removeprefix("assert ")
    return one_line(error)


def _crash_site(error, pieces):
    """The innermost line of the reader's own that the error passed through."""
    files = {function.__code__.co_filename for piece in pieces.values() for function in functions_of(piece)}
    sites = [(frame.f_code.co_filename, line) for frame, line in walk_tb(error.__traceback__)]
    return next((site for site in reversed(sites) if site[0] in files), None)


def _definition(piece, call):
    method = "forward" if call.arguments else "__init__"
    functions = sorted(functions_of(piece), key=lambda function: function.__name__ != method)
    codes = [function.__code__ for function in functions]
    return _place(codes[0].co_filename, codes[0].co_firstlineno) if codes else "an unknown line"


def _place(file, line):
    path = Path(file)
    return f"{path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path}:{line}"


def _tutorial(name, ids):
    """Where the claim is made, or else where the piece is first met."""
    ledger = claims()
    entries = [*(ledger[id] for id in ids), *(entry for entry in ledger.values() if entry.get("piece") == name)]
    for entry in entries:
        if entry["tutorial"] != "ours":
            section = "section " if entry["tutorial"] == "peek" else ""
            return f"the {entry['tutorial']} tutorial, {section}{entry['where']}"
    return "neither covers this; the decoder tutorial's `DecoderOnlyLM.generate` is only greedy"
