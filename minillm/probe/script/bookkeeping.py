"""Changes the user's code so that it enters its totals, means and best weights in the books. No line moves."""

import ast
from unittest.mock import patch

from .. import guesses
from .editing import Editor, assigned_in, may_skip, passed_through

_WRAPPERS = ("enumerate", "tqdm")  # they make as many rounds as their first argument


class Bookkeeper(Editor):
    def __init__(self, file: str) -> None:
        super().__init__(file)
        self.loops: list[ast.For | ast.While] = []
        self.branches: list[ast.If] = []  # inside the innermost loop
        self.adding: set[ast.AST] = set()  # the loops that hold a total, and those around them

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        with patch.multiple(self, loops=[], branches=[]):
            return node if node.name == "forward" else super().visit_FunctionDef(node)

    def visit_For(self, node: ast.For | ast.While) -> ast.AST:
        with patch.multiple(self, loops=[*self.loops, node], branches=[]):
            self.generic_visit(node)
        if isinstance(node, ast.For) and (node in self.adding or ".backward(" in ast.unparse(node)):
            holder, items = None, node.iter
            while isinstance(items, ast.Call) and items.args and ast.unparse(items.func).endswith(_WRAPPERS):
                holder, items = items, items.args[0]
            if holder is None:
                node.iter = passed_through("books.enters", items, repr(self.place(node)))
            elif not isinstance(items, ast.Starred):
                holder.args[0] = passed_through("books.enters", items, repr(self.place(node)))
        return node

    visit_While = visit_For

    def visit_If(self, node: ast.If) -> ast.AST:
        with patch.object(self, "branches", [*self.branches, node]):
            return self.generic_visit(node)

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        name = ast.unparse(node.target)
        if isinstance(node.op, ast.Div) and guesses.TOTAL.fullmatch(name):
            node.value = self._divisor(node.value, name)
        elif isinstance(node.op, ast.Add) and guesses.TOTAL.fullmatch(name) and self.loops and not self.branches:
            *outer, loop = self.loops
            around, trains = self.place(outer[-1]) if outer else None, ".backward(" in ast.unparse(loop)
            facts = name, self.place(loop), around, trains, assigned_in(loop), may_skip(loop)
            node.value = passed_through("books.adds", node.value, f"{name}, *{facts}")
            self.adding.update(self.loops[-2:])
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        """A quotient that is scaled again is left alone: only the whole may be the mean."""
        name = ast.unparse(node.left)
        if isinstance(node.op, ast.Div) and guesses.TOTAL.fullmatch(name):
            node.right = self._divisor(node.right, name)
        return node if isinstance(node.op, ast.Div | ast.Mult) else self.generic_visit(node)

    def _divisor(self, divisor: ast.expr, total: str) -> ast.expr:
        names = tuple(ast.unparse(part) for part in ast.walk(divisor) if isinstance(part, ast.Name | ast.Attribute))
        is_reset = any(total.removesuffix(".item()") in assigned_in(branch) for branch in self.branches)
        facts = self.place(divisor), names, self.place(self.loops[-1]) if self.loops else None, is_reset
        return passed_through("books.divides", divisor, f"{total}, {self._period()}, *{facts}")

    def _period(self) -> str | None:
        """The 100 of `if step % 100 == 0`, unless another branch stands around that one."""
        parts = ast.walk(self.branches[0].test) if len(self.branches) == 1 else ()
        periods = [ast.unparse(p.right) for p in parts if isinstance(p, ast.BinOp) and isinstance(p.op, ast.Mod)]
        return periods[0] if len(periods) == 1 and "(" not in periods[0] else None

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        self.generic_visit(node)
        name, is_a_copy_on_a_gpu = ast.unparse(node.targets[0]), "cpu" in ast.unparse(node.value)
        if self.branches and guesses.BEST.fullmatch(name) and not is_a_copy_on_a_gpu:
            facts = name, self.place(node), f"{self.file}:{self.branches[-1].end_lineno}"
            node.value = passed_through("books.sets_aside", node.value, f"*{facts}")
        return node
