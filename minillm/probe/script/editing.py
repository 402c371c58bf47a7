"""What the passes that change the user's code have in common."""

import ast
from typing import Any

NAME = "_minillm_meter"  # of the meter, among the user's globals


class Editor(ast.NodeTransformer):
    def __init__(self, file: str) -> None:
        self.file = file

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        """A compiler could not call the meter."""
        is_compiled = any("jit" in ast.unparse(decorator) for decorator in node.decorator_list)
        return node if is_compiled else self.generic_visit(node)

    def place(self, node: ast.stmt | ast.expr) -> str:
        return f"{self.file}:{node.lineno}"


def parsed(text: str, beside: ast.AST) -> Any:
    """A statement, on the line of the node that it stands beside."""
    [statement] = ast.parse(text).body
    for part in ast.walk(statement):
        ast.copy_location(part, beside)
    return statement


def passed_through(method: str, value: ast.expr, arguments: str) -> ast.expr:
    """A call of the meter that is given the value, and returns it."""
    call = parsed(f"{NAME}.{method}(None, {arguments})", value).value
    call.args[0] = value
    return call


def assigned_in(node: ast.AST) -> tuple[str, ...]:
    names = (part for part in ast.walk(node) if isinstance(part, ast.Name | ast.Attribute | ast.Subscript))
    return tuple(ast.unparse(name) for name in names if isinstance(name.ctx, ast.Store))


def may_skip(loop: ast.AST) -> bool:
    return any(isinstance(part, ast.Break | ast.Continue | ast.Return) for part in ast.walk(loop))
