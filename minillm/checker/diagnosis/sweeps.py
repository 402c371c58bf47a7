"""Reads the loops that try several values of a setting, for whether each value reaches what is trained."""

import ast
import re
from collections.abc import Iterator

from ...probe import guesses
from ...probe.script.editing import assigned_in
from ...probe.script.texts import functions, nodes

_SHOWING = re.compile(r"print|.*\.(append|info|write)")


def settings() -> Iterator[tuple[str, str, bool]]:
    """The name of each, the line of its loop, and whether anything may read it."""
    for file, loop in nodes():
        match loop:
            case ast.For(ast.Name(name), values, body) if _is_a_setting(name) and "range" not in ast.unparse(values):
                if guesses.TRAINS.search(ast.unparse(body)):  # type: ignore[arg-type]
                    is_read = any(_reads(each, name, loop) for each in body) or _is_read_as_a_global(name)
                    yield name, f"{file}:{loop.lineno}", is_read


def _is_a_setting(name: str) -> bool:
    return any(pattern.fullmatch(name) for pattern in (guesses.SETTING, *guesses.SIZES.values()))


def _reads(node: ast.AST, name: str, loop: ast.For) -> bool:
    """Other than to label a result."""
    match node:
        case ast.Name(found):
            return found == name
        case ast.Assign([ast.Attribute() as target], ast.Name(found)) if found == name:
            return not _is_read_only_from_new_objects(target, loop)
        case ast.Assign([ast.Subscript()], value):
            return _reads(value, name, loop)
        case ast.Expr(ast.Call(function, args)) if _SHOWING.fullmatch(ast.unparse(function)):
            calls = (part for each in args for part in ast.walk(each) if isinstance(part, ast.Call))
            return any(_reads(call, name, loop) for call in calls)
    return any(_reads(child, name, loop) for child in ast.iter_child_nodes(node))


def _is_read_as_a_global(name: str) -> bool:
    for _, function in functions():
        own = {*assigned_in(function), *(each.arg for each in ast.walk(function) if isinstance(each, ast.arg))}
        if name not in own and any(isinstance(each, ast.Name) and each.id == name for each in ast.walk(function)):
            return True
    return False


def _instances_in(scope: ast.AST) -> set[str]:
    """The names that it gives to new objects of the user's classes, as in `config = Config()`."""
    new = {f"{node.name}()" for _, node in nodes() if isinstance(node, ast.ClassDef)}
    assignments = (node for node in ast.walk(scope) if isinstance(node, ast.Assign))
    return {ast.unparse(node.targets[0]) for node in assignments if ast.unparse(node.value) in new}


def _is_read_only_from_new_objects(target: ast.Attribute, loop: ast.For) -> bool:
    """The loop sets an attribute of one config, and each function that reads that attribute builds its own."""
    others = [function for _, function in functions() if loop not in ast.walk(function)]
    are_new = [
        scope is not loop and ast.unparse(node.value) in _instances_in(scope)
        for scope in [loop, *others]
        for node in ast.walk(scope)
        if isinstance(node, ast.Attribute) and node.attr == target.attr and isinstance(node.ctx, ast.Load)
    ]
    modules = (node for _, node in nodes() if isinstance(node, ast.Module))
    return bool(are_new) and all(are_new) and any(ast.unparse(target.value) in _instances_in(each) for each in modules)
