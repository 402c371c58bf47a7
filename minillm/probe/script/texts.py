"""The user's own files as text, syntax trees and instructions, for mistakes that a short run may not reach."""

import ast
import dis
import linecache
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import CodeType
from typing import Any

from .meter import METER

_IMPORT = re.compile(r"^[ \t]*(?:from|import) \.?(\w+)", re.MULTILINE)


@cache  # the files are read only for the report, when no more are loaded
def texts() -> dict[str, str]:
    """Of the files that were loaded, and of those beside them that a line would import later."""
    files = list(METER.files)
    for file in files:  # which grows
        imported = (Path(file).with_name(f"{name}.py") for name in _IMPORT.findall(text_of(file)))
        files += dict.fromkeys(str(path) for path in imported if path.is_file() and str(path) not in files)
    return {file: text_of(file) for file in files}


def text_of(file: str) -> str:
    return "".join(linecache.getlines(file))


@cache
def compiled(text: str, flags: int = 0) -> Any:
    """A notebook's cell may be no valid program. Warnings were given when it was loaded."""
    with suppress(SyntaxError), warnings.catch_warnings(action="ignore"):
        return compile(text, "", "exec", flags, dont_inherit=True)
    return compiled("", flags)


@cache
def _words_in_use() -> set[str]:
    lines = (line.partition("#")[0] for text in texts().values() for line in text.split("\n"))
    uses = (line for line in lines if not re.match(r"\s*(def|from|import) ", line))
    return {word for line in uses for word in re.findall(r"\w+", line)}


def is_used(function: str) -> bool:
    return function.startswith(("<", "__init__")) or function in _words_in_use()


def instructions(code: CodeType) -> Iterator[tuple[CodeType, dis.Instruction]]:
    """Of the code, and of the functions and classes in it that some line uses."""
    yield from ((code, instruction) for instruction in dis.get_instructions(code))
    for inner in code.co_consts:
        if isinstance(inner, CodeType) and is_used(inner.co_name):
            yield from instructions(inner)


def loops_in(node: ast.AST) -> Iterator[ast.For | ast.While]:
    """The outermost inside it, but for those of functions that are never used."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.For | ast.While):
            yield child
        elif not isinstance(child, ast.FunctionDef) or is_used(child.name):
            yield from loops_in(child)


def training_loops() -> Iterator[tuple[str, ast.For | ast.While]]:
    for file, text in texts().items():
        loops = loops_in(compiled(text, ast.PyCF_ONLY_AST)) if ".backward(" in text else ()
        yield from ((file, loop) for loop in loops if ".backward(" in ast.unparse(loop))


@cache  # a dozen checks go through them
def nodes() -> list[tuple[str, ast.AST]]:
    return [(file, node) for file, text in texts().items() for node in ast.walk(compiled(text, ast.PyCF_ONLY_AST))]


def calls() -> Iterator[tuple[str, ast.Call]]:
    """Each with its place."""
    return ((f"{file}:{node.lineno}", node) for file, node in nodes() if isinstance(node, ast.Call))


def functions() -> Iterator[tuple[str, ast.FunctionDef]]:
    """Those in use, each with its file."""
    return ((file, node) for file, node in nodes() if isinstance(node, ast.FunctionDef) and is_used(node.name))
