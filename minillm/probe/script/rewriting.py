"""Changes the user's code, as it is loaded, so that it asks the meter. No line moves."""

import ast
import site
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

from .. import guesses
from .bookkeeping import Bookkeeper
from .editing import NAME, Editor, parsed, passed_through
from .meter import METER

_OLD_CONSTRUCTORS = {"Tensor", "torch.Tensor", "torch.FloatTensor", "torch.DoubleTensor"}


def rewritten(tree: ast.Module, file: str) -> ast.Module:
    METER.files[file] = None
    return Metered(file).visit(Bookkeeper(file).visit(tree))


class Metered(Editor):
    def __init__(self, file: str) -> None:
        super().__init__(file)
        self.function: ast.FunctionDef | None = None
        self.loop: tuple[str, list[str]] | None = None  # the innermost: its start, and its periodic branches
        self.is_about_teaching = False  # the assignment or the branch that is being visited

    @property
    def _is_in_forward(self) -> bool:
        return bool(self.function and self.function.name == "forward")

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        with patch.multiple(self, function=node, loop=None):
            return super().visit_FunctionDef(node)

    def visit_For(self, node: ast.For | ast.While) -> Any:
        if self._is_in_forward:
            return self.generic_visit(node)
        start, branches = f"_minillm_{node.lineno}", list[str]()
        with patch.object(self, "loop", (start, branches)):
            self.generic_visit(node)
        asks = f"{NAME}.ends({start}, {self.place(node)!r}, {tuple(branches)})"
        node.body.insert(0, parsed(f"if {NAME}.work - {start} > {NAME}.allowance and {asks}: break", node))
        return [parsed(f"{start} = {NAME}.work", node), node]

    visit_While = visit_For

    def visit_ListComp(self, node: ast.ListComp) -> ast.AST:
        """`[sample(model) for _ in range(100)]` is a loop too."""
        self.generic_visit(node)
        first = node.generators[0]
        if isinstance(node.elt, ast.Call) and not (first.is_async or self._is_in_forward):
            first.iter = passed_through("until_it_ends", first.iter, repr(self.place(node)))
            return passed_through("filled_up", node, "")
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if ast.unparse(node.func) in _OLD_CONSTRUCTORS:
            node.func = passed_through("marking", node.func, "")
        return node

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        with patch.object(self, "is_about_teaching", self.is_about_teaching or _chooses_the_truth(node)):
            return self.generic_visit(node)

    def visit_If(self, node: ast.If) -> ast.AST:
        with patch.object(self, "is_about_teaching", _chooses_the_truth(node)):
            self.generic_visit(node)
        parts = node.test.values if isinstance(node.test, ast.BoolOp) else [node.test]
        periodic = [place for place, part in enumerate(parts) if guesses.PERIODIC.fullmatch(ast.unparse(part))]
        if self.loop and periodic:  # as in `step > 0 and step % 500 == 0`
            self.loop[1].append(branch := f"{self.place(node)} if")
            either = parsed(f"_ or {NAME}.is_due({self.loop[0]}, {branch!r})", node).value
            either.values[0], parts[periodic[0]] = parts[periodic[0]], either
            node.test = node.test if parts[1:] else either
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        with patch.object(self, "is_about_teaching", guesses.TEACHING.search(ast.unparse(node.targets[0]))):
            return self.generic_visit(node)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        """`random.random() < teacher_forcing_ratio`. Only a decoder that reads its labels shows how they line up."""
        if _is_a_toss(node) and (self.is_about_teaching or guesses.TEACHING.search(ast.unparse(node))):
            node.comparators[0] = passed_through("tosses", node.comparators[0], repr(self.place(node)))
            node.left = parsed(f"0.0 if {NAME}.always_teaches else {ast.unparse(node.left)}", node).value
        return node

    def visit_Return(self, node: ast.Return) -> ast.AST:
        """`get_batch("val")` may split the data itself, in variables that are gone afterwards."""
        self.generic_visit(node)
        names = [argument.arg for argument in self.function.args.args] if self.function else []
        if self.function and node.value and (split := next(filter(guesses.SPLIT.fullmatch, names), None)):
            node.value = passed_through("returns", node.value, f"{self.function.name!r}, {split}, locals()")
        return node


def _is_a_toss(node: ast.expr) -> bool:
    is_a_call = isinstance(node, ast.Compare) and isinstance(node.left, ast.Call)
    return is_a_call and bool(guesses.TOSS.fullmatch(ast.unparse(node.left)))  # type: ignore[attr-defined]


def _chooses_the_truth(node: ast.If | ast.IfExp) -> bool:
    """`target[t] if random.random() < 0.5 else predicted`"""
    if not (_is_a_toss(node.test) and "<" in ast.unparse(node.test)):
        return False
    heads, tails = (ast.unparse(part) for part in (node.body, node.orelse))  # type: ignore[arg-type]
    return bool(guesses.TRUTH.search(heads) and guesses.OWN_GUESS.search(tails))


def is_the_users_code(file: str) -> bool:
    libraries = [sysconfig.get_path("stdlib"), *site.getsitepackages(), str(Path(__file__).parents[2])]
    path = Path(file)
    return "site-packages" not in path.parts and not any(map(path.is_relative_to, libraries))


@contextmanager
def imports_rewritten(*folders: Path) -> Iterator[None]:
    """The training loop is often in another file than the script."""
    execute = SourceFileLoader.exec_module

    def execute_rewritten(loader: SourceFileLoader, module: ModuleType) -> None:
        if not (any(map(Path(loader.path).is_relative_to, folders)) and is_the_users_code(loader.path)):
            return execute(loader, module)
        tree = rewritten(ast.parse(loader.get_data(loader.path), loader.path), loader.path)
        vars(module)[NAME] = METER
        exec(compile(tree, loader.path, "exec", dont_inherit=True), vars(module))

    with patch.object(SourceFileLoader, "exec_module", execute_rewritten):
        yield
