"""Reads how a script labels a picture of a matrix, such as its attention, with tokens."""

import ast
import re
from collections.abc import Iterator

from ...probe.script.texts import nodes

_PICTURE = re.compile(r"\.(matshow|imshow)\(")


def labellings() -> Iterator[tuple[str, bool]]:
    """The place of each, and whether its labels start one cell late.

    matplotlib's own ticks start at -1, outside the picture, so many scripts start with a blank label for that one.
    """
    for file, node in nodes():
        if isinstance(node, ast.FunctionDef | ast.Module):
            statements = [each for each in node.body if not isinstance(each, ast.FunctionDef | ast.ClassDef)]
            if _PICTURE.search(text := "\n".join(map(ast.unparse, statements))):
                for call, axis in _labelling_calls(statements):
                    starts_at_zero = re.search(rf"set_{axis}ticks\((list\(|\w+\.)?a?range\((0, )?[^,]*\)\)", text)
                    is_late = starts_at_zero and ast.unparse(call.args[0]).startswith("[''] +")
                    yield f"{file}:{call.lineno}", bool(is_late)


def _labelling_calls(statements: list[ast.stmt]) -> Iterator[tuple[ast.Call, str]]:
    for node in (node for statement in statements for node in ast.walk(statement)):
        match node:
            case ast.Call(ast.Attribute(_, "set_xticklabels" | "set_yticklabels" as method), [_, *_]):
                yield node, method[4]
