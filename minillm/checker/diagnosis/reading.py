"""Reads the script's own files for mistakes that a short run may not reach."""

import ast
import builtins
import dis
import linecache
import re
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import pairwise
from types import CodeType, ModuleType
from typing import Any

from ...probe import guesses
from ...probe.script.editing import assigned_in
from ...probe.script.meter import METER
from ...probe.script.variables import lines_matching

_MAKES_OR_PROBES_NAMES = re.compile(r"NameError|\b(globals|locals|dir)\(\)|\bexec\(")
_BRINGS_NAMES = re.compile(r"import \*|_minillm_run")  # in a cell, which may not have been reached


def _texts() -> dict[str, str]:
    return {file: "".join(linecache.getlines(file)) for file in list(METER.files)}


@cache
def _compiled(text: str, flags: int = 0) -> Any:
    """A notebook's cell may be no valid program. Warnings were given when it was loaded."""
    with suppress(SyntaxError), warnings.catch_warnings(action="ignore"):
        return compile(text, "", "exec", flags, dont_inherit=True)
    return _compiled("", flags)


@cache  # the files are read only for the report, when no more are loaded
def _words_in_use() -> set[str]:
    lines = (line.partition("#")[0] for text in _texts().values() for line in text.split("\n"))
    uses = (line for line in lines if not re.match(r"\s*(def|from|import) ", line))
    return {word for line in uses for word in re.findall(r"\w+", line)}


def _is_used(function: str) -> bool:
    return function.startswith(("<", "__init__")) or function in _words_in_use()


def _instructions(code: CodeType) -> Iterator[tuple[CodeType, dis.Instruction]]:
    """Of the code, and of the functions and classes in it that some line uses."""
    yield from ((code, instruction) for instruction in dis.get_instructions(code))
    for inner in code.co_consts:
        if isinstance(inner, CodeType) and _is_used(inner.co_name):
            yield from _instructions(inner)


def _globals() -> Iterator[tuple[ModuleType, dict[str, str], dict[str, str]]]:
    """Each module whose text shows them all, with those that it assigns to and those that it reads, and where first."""
    modules = {vars(each).get("__file__"): each for each in list(sys.modules.values()) if type(each) is ModuleType}
    found = defaultdict[ModuleType, defaultdict[str, dict[str, str]]](lambda: defaultdict(dict))
    unknowable = set[ModuleType]()
    for file, text in _texts().items():
        module, top = modules.get(file, sys.modules["__main__"]), _compiled(text)  # a notebook's cells share one
        if _MAKES_OR_PROBES_NAMES.search(text) or (file not in modules and _BRINGS_NAMES.search(text)):
            unknowable.add(module)
        for code, step in _instructions(top):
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
    measurements = set(lines_matching(r"\.shape\b|\.size\(|\blen\("))  # as in `batch_size, length = ids.shape`
    for module, assigned, read in _globals():
        for name, place in assigned.items() if module.__name__ == "__main__" else ():
            if guesses.SETTING.fullmatch(name) and place not in measurements:
                yield name, place, name in read or bool(lines_matching(rf"import\b.*\b{name}\b"))


def _shown(call: ast.Call) -> Iterator[tuple[str, str]]:
    """Each value in its f-strings, after the text before it."""
    for string in (node for node in ast.walk(call) if isinstance(node, ast.JoinedStr)):
        for label, field in pairwise(string.values):
            if isinstance(label, ast.Constant) and isinstance(field, ast.FormattedValue):
                yield str(label.value).lower(), ast.unparse(field.value)


def score_printed_twice() -> str | None:
    """Where one value is printed as the training score and as the held-out one."""
    for file, text in _texts().items():
        for call in (node for node in ast.walk(_compiled(text, ast.PyCF_ONLY_AST)) if isinstance(node, ast.Call)):
            others = {
                value for label, value in _shown(call) if "train" not in label and guesses.HELD_OUT_SCORE.search(label)
            }
            if any("train" in label and value in others for label, value in _shown(call)):
                return f"{file}:{call.lineno}"
    return None


def seed_in_a_layer() -> str | None:
    """In a constructor that another calls. That of the whole model runs only once."""
    codes = {file: list(_instructions(_compiled(text))) for file, text in _texts().items()}
    steps = [(file, code, step) for file in codes for code, step in codes[file] if "__init__" in code.co_qualname]
    named = {step.argval for _, _, step in steps if isinstance(step.argval, str)}
    for file, code, step in steps:
        if step.argval == "manual_seed" and code.co_qualname.partition(".")[0] in named:
            return f"{file}:{step.line_number}"
    return None


def _loops(node: ast.AST) -> Iterator[ast.For | ast.While]:
    """The outermost inside it, but for those of functions that are never used."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.For | ast.While):
            yield child
        elif not isinstance(child, ast.FunctionDef) or _is_used(child.name):
            yield from _loops(child)


def _training_loops() -> Iterator[tuple[str, ast.For | ast.While]]:
    for file, text in _texts().items():
        loops = _loops(_compiled(text, ast.PyCF_ONLY_AST)) if ".backward(" in text else ()
        yield from ((file, loop) for loop in loops if ".backward(" in ast.unparse(loop))


def rate_of_a_constant(numbers: set[str]) -> str | None:
    """Where a training loop asks a function for its learning rate, given only `numbers` that it never changes."""
    for file, loop in _training_loops():
        for node in ast.walk(loop):
            match node:
                case ast.Assign([target], ast.Call(ast.Name(name), [_, *_]) as call):
                    given = {ast.unparse(each) for each in [*call.args, *(named.value for named in call.keywords)]}
                    is_a_rate = guesses.RATE.fullmatch(ast.unparse(target)) and lines_matching(rf"def {name}\(")
                    if is_a_rate and given <= numbers - set(assigned_in(loop)):
                        return f"{file}:{node.lineno}"
    return None


def means_of_all_epochs() -> Iterator[tuple[str, str]]:
    """Lists that get each batch's loss and are never emptied, and where each epoch takes their mean."""
    for file, epochs in _training_loops():
        for batches in _loops(epochs):
            later = [node for node in epochs.body if node.lineno > (batches.end_lineno or 0)]
            for name in set(re.findall(r"([\w.]+)\.append\(\w*loss", ast.unparse(batches))):
                if name not in assigned_in(epochs) and not re.search(rf"{name}(\.clear|\[:\])", ast.unparse(epochs)):
                    means = (n for n in later if re.search(rf"(mean|average)\((\w+\.\w+\()?{name}\)", ast.unparse(n)))
                    yield from ((name, f"{file}:{node.lineno}") for node in means)
