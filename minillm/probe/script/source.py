"""A script or a notebook, as top-level statements that can be run one at a time."""

import __future__

import ast
import dis
import json
import linecache
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from traceback import extract_tb
from types import CodeType, FrameType, ModuleType
from unittest.mock import MagicMock

from ...errors import InputError
from ..crash import one_line
from ..guesses import SAMPLER, TRAINS
from .editing import NAME
from .meter import METER
from .rewriting import rewritten
from .variables import users_frames

_SHELL_OR_MAGIC = re.compile(r"(\s*)([\w, ]+=\s*)?(!(?!=)|%[A-Za-z%]|\?|[\w.]+\?+\s*$|(pip|conda|cd|ls) [-\w./])")
_RUNS_ITS_BODY = re.compile(r"%%(time|capture|prun)\b")
_WRITES_ITS_BODY = re.compile(r"%%(?:writefile|file) +(-a +)?['\"]?(.+?)['\"]?\s*?\n")
_RUNS_A_FILE = re.compile(r"\s*%run +(?:-\w+ +)*['\"]?(.+?\.(?:py|ipynb))")


@dataclass(frozen=True)
class Statement:
    node: ast.stmt
    code: CodeType

    @property
    def is_a_definition(self) -> bool:
        return isinstance(self.node, ast.FunctionDef | ast.ClassDef | ast.Import | ast.ImportFrom)


def statements_of(path: Path) -> list[Statement]:
    if path.suffix != ".ipynb":
        return _compiled(path.read_bytes(), str(path), flags=0)
    found = []
    for name, text in _cells(path):
        linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
        try:
            found += _compiled(text, name, flags=0)
        except SyntaxError as error:  # the other cells run all the same, as they did for its author
            print(f"skipped {name}: {one_line(error)}", file=sys.stderr)
    return found


def _compiled(text: str | bytes, name: str, flags: int) -> list[Statement]:
    found = []
    for node in ast.parse(text, name).body:
        tree = rewritten(ast.Module([node], []), name)
        found.append(Statement(node, compile(tree, name, "exec", flags, dont_inherit=True)))
        flags |= found[-1].code.co_flags & __future__.annotations.compiler_flag
    return found


def _cells(path: Path) -> Iterator[tuple[str, str]]:
    try:
        cells = [(cell["cell_type"], "".join(cell["source"])) for cell in json.loads(path.read_bytes())["cells"]]
    except ValueError, KeyError, TypeError:
        raise InputError("not a Jupyter notebook, or cut short") from None
    for number, (kind, text) in enumerate(cells, start=1):
        name, start = f"{path}[cell {number}]", text.lstrip()
        if kind == "code" and (found := _WRITES_ITS_BODY.match(start)):
            mode, body = "a" if found[1] else "w", start[found.end() :] + "\n"
            yield name, f"with open({found[2]!r}, {mode!r}, encoding='utf-8') as _: _.write({body!r})"
        elif kind == "code" and (not start.startswith("%%") or _RUNS_ITS_BODY.match(start)):
            yield name, _without_magics(text)


def _without_magics(text: str) -> str:
    """Only lines that Python refuses are looked at: one in a string, or in brackets, may start in the same way."""
    lines = text.splitlines()
    for _ in lines:
        try:
            ast.parse("\n".join(lines))
            break
        except SyntaxError as error:
            place = min(error.lineno or 1, len(lines)) - 1
            if not (found := _SHELL_OR_MAGIC.match(lines[place])):
                break
            while lines[place].endswith("\\") and place + 1 < len(lines):
                lines[place], place = "", place + 1
            timed = re.sub(r"%time\s+", "", lines[place], count=1)  # it may well be the training
            instead = f"_minillm_run({run[1]!r})" if (run := _RUNS_A_FILE.match(lines[place])) else "pass"
            lines[place] = timed if timed != lines[place] else found[1] + instead
    return "\n".join(lines) + "\n"


def trains_another_model(statements: list[Statement], start: int) -> bool:
    """Whether from here on a model's class is defined, and something is trained after that."""
    functions = [each.node for each in statements if isinstance(each.node, ast.FunctionDef)]
    trainers = [f"{node.name}(" for node in functions if TRAINS.search(ast.unparse(node))]
    for place, statement in enumerate(statements[start:], start):
        if isinstance(statement.node, ast.ClassDef) and "Module" in "".join(map(ast.unparse, statement.node.bases)):
            texts = [ast.unparse(later.node) for later in statements[place:] if not later.is_a_definition]
            return any(TRAINS.search(text) or any(call in text for call in trainers) for text in texts)
    return False


def has_a_sampler_ahead(frame: FrameType, statements: list[Statement]) -> bool:
    """Whether the rest of a running function names one, or one of these statements does."""
    rests = [(each.f_code, each.f_lasti) for each in users_frames(frame)]
    rests += [(each.code, 0) for each in statements if not each.is_a_definition]
    steps = (step for code, start in rests for step in dis.get_instructions(code) if step.offset > start)
    return any(step.opcode in dis.hasname and SAMPLER.search(step.argval) for step in steps)


def module_for(path: Path, name: str) -> ModuleType:
    """An empty module that finds the file's siblings, whether it imports them as a script or as part of a package."""
    root = path.parent
    while (root / "__init__.py").is_file():
        root = root.parent
    package = path.parent.relative_to(root).parts
    hides_its_package = package and any(path.with_name(package[0] + ending).exists() for ending in ("", ".py"))
    folders = [str(root), str(path.parent)] if hides_its_package else [str(path.parent), str(root)]
    sys.path[:] = dict.fromkeys([*folders, *sys.path, str(Path.cwd())])  # the last, as `python -m` and editors do

    module = sys.modules[name] = ModuleType(name)  # dataclasses and inspect look it up
    module.__file__, module.__package__ = str(path), ".".join(package)
    if name != "__main__":  # linecache asks any other module for its loader
        module.__spec__ = ModuleSpec(".".join([*package, name]), SourceFileLoader(name, str(path)))
    vars(module)[NAME] = METER
    if path.suffix == ".ipynb":
        vars(module).update(display=print, get_ipython=MagicMock, _minillm_run=partial(_run_in, vars(module)))
    return module


def _run_in(names: dict, file: str) -> None:
    """As `%run` does. Notebooks share their classes that way."""
    for statement in statements_of(Path(file).resolve()):
        exec(statement.code, names)


def place_of(error: BaseException, path: Path) -> str:
    """The innermost line that the error passed through in the file or beside it."""
    frames = [f for f in extract_tb(error.__traceback__) if f.filename.startswith(str(path.resolve().parent))]
    frames = [frame for frame in frames if "site-packages" not in frame.filename]
    if not frames:
        return str(path)
    return f"{path.parent / Path(frames[-1].filename).relative_to(path.resolve().parent)}, line {frames[-1].lineno}"
