"""Compares the names that a script passes by position with those of the parameters that receive them."""

import ast
from collections import defaultdict
from collections.abc import Iterator

from ...probe import guesses
from ...probe.script.texts import calls, nodes


def _signatures() -> dict[str, list[str]]:
    """Of its functions and constructors. A name that is defined in two ways is left out."""
    found = defaultdict(set)
    for _, node in nodes():
        if isinstance(node, ast.ClassDef):
            for method in node.body:
                if isinstance(method, ast.FunctionDef) and method.name == "__init__":
                    found[node.name].add(tuple(each.arg for each in method.args.args[1:]))
        elif isinstance(node, ast.FunctionDef) and not any(each.arg in ("self", "cls") for each in node.args.args):
            found[node.name].add(tuple(each.arg for each in node.args.args))
    return {name: list(*ways) for name, ways in found.items() if len(ways) == 1}


def _role(name: str) -> str | None:
    return next((role for role, pattern in guesses.SIZES.items() if pattern.fullmatch(name)), None)


def passed_by_position() -> Iterator[tuple[str, dict[str, str]]]:
    """The place of each call, and the last word of what each parameter gets."""
    signatures = _signatures()
    for place, call in calls():
        parameters = signatures.get(ast.unparse(call.func), [])
        if parameters and not any(isinstance(each, ast.Starred) for each in call.args):
            words = (ast.unparse(each).rpartition(".")[2].lower() for each in call.args)
            yield place, dict(zip(map(str.lower, parameters), words, strict=False))


def mix_ups(given: dict[str, str]) -> Iterator[tuple[str, str]]:
    """Parameters and their arguments, where two are swapped, or one kind of size stands for another."""
    for parameter, word in given.items():
        is_swapped = word != parameter and given.get(word) == parameter and len(word) > 2
        if is_swapped or len({_role(parameter), _role(word)} - {None}) == 2:
            yield parameter, word


def options() -> Iterator[tuple[str, str, bool]]:
    """Settings on the command line: the name, the line, and whether anything may read it."""
    read = {node.attr for _, node in nodes() if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load)}
    read |= {node.value for _, node in nodes() if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    are_passed_on = any(each.arg is None for _, call in calls() for each in call.keywords)  # as `**vars(args)`
    for place, call in calls():
        if ast.unparse(call.func).endswith(".add_argument") and "dest" not in (each.arg for each in call.keywords):
            flags = (ast.unparse(each).strip("'") for each in call.args)
            flag = next((flag for flag in flags if flag.startswith("--")), "")
            if guesses.SETTING.fullmatch(name := flag[2:].replace("-", "_")):
                yield flag, place, are_passed_on or name in read
