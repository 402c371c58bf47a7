"""Reads the script's instructions for the names that it assigns to and looks up."""

import builtins
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from types import ModuleType

from ...probe import guesses
from ...probe.script.meter import METER
from ...probe.script.texts import compiled, instructions, text_of, texts
from ...probe.script.variables import lines_matching

_MAKES_OR_PROBES_NAMES = re.compile(r"NameError|\b(globals|locals|dir)\(\)|\bexec\(")
_BRINGS_NAMES = re.compile(r"import \*|_minillm_run")  # in a cell, which may not have been reached


def _globals() -> Iterator[tuple[ModuleType, dict[str, str], dict[str, str]]]:
    """Each module whose text shows them all, with those that it assigns to and those that it reads, and where first."""
    modules = {vars(each).get("__file__"): each for each in list(sys.modules.values()) if type(each) is ModuleType}
    found = defaultdict[ModuleType, defaultdict[str, dict[str, str]]](lambda: defaultdict(dict))
    unknowable = set[ModuleType]()
    for file in list(METER.files):
        text = text_of(file)
        module, top = modules.get(file, sys.modules["__main__"]), compiled(text)  # a notebook's cells share one
        if _MAKES_OR_PROBES_NAMES.search(text) or (file not in modules and _BRINGS_NAMES.search(text)):
            unknowable.add(module)
        for code, step in instructions(top):
            action = step.opname.replace("NAME", "GLOBAL") if code is top else step.opname
            if action.endswith(("_GLOBAL", "_NAME")):
                found[module][action].setdefault(step.argval, f"{file}:{step.line_number}")
    for module in (module for module in found if module not in unknowable):
        uses = found[module]
        in_classes = {name: at for name, at in uses["LOAD_NAME"].items() if name in uses["STORE_GLOBAL"]}
        yield module, uses["STORE_GLOBAL"], in_classes | uses["LOAD_GLOBAL"]


def undefined_names() -> Iterator[tuple[str, str]]:
    """Globals that no line assigns to and no import has brought, each with the first line that needs it."""
    for module, assigned, read in _globals():
        bound = {*assigned, *vars(module), *vars(builtins)}
        yield from ((name, place) for name, place in read.items() if name not in bound)


def settings() -> Iterator[tuple[str, str, bool]]:
    """Of the script itself, as other files' may be imported: the name, the line, and whether anything reads it."""
    measurements = set(lines_matching(guesses.MEASUREMENT))  # as in `batch_size, length = ids.shape`
    for module, assigned, read in _globals():
        for name, place in assigned.items() if module.__name__ == "__main__" else ():
            if guesses.SETTING.fullmatch(name) and place not in measurements:
                yield name, place, name in read or bool(lines_matching(rf"import\b.*\b{name}\b"))


def seed_in_a_layer() -> str | None:
    """In a constructor that another calls. That of the whole model runs only once."""
    codes = {file: list(instructions(compiled(text))) for file, text in texts().items()}
    steps = [(file, code, step) for file in codes for code, step in codes[file] if "__init__" in code.co_qualname]
    named = {step.argval for _, _, step in steps if isinstance(step.argval, str)}
    for file, code, step in steps:
        if step.argval == "manual_seed" and code.co_qualname.partition(".")[0] in named:
            return f"{file}:{step.line_number}"
    return None
