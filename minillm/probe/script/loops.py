"""Lets the user's loops be ended early, so that a script gets from its first steps to what follows its training."""

import ast
import site
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

NAME = "_minillm_meter"


@dataclass
class Meter:
    """A loop ends once `work` has grown by more than `allowance` since it began."""

    work: int = 0
    allowance: float = float("inf")
    imported: set[str] = field(default_factory=set)  # the packages that the user's files name

    @property
    def ends_loops(self) -> bool:
        return self.allowance < float("inf")


METER = Meter()


class Metered(ast.NodeTransformer):
    """It adds no call, and moves no line."""

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        is_compiled = any("jit" in ast.unparse(decorator) for decorator in node.decorator_list)
        return node if is_compiled or node.name == "forward" else self.generic_visit(node)

    def visit_For(self, node: ast.For | ast.While) -> list[ast.stmt]:
        self.generic_visit(node)
        start = f"_minillm_{node.lineno}"
        added = ast.parse(f"{start} = {NAME}.work\nif {NAME}.work - {start} > {NAME}.allowance: break")
        for part in ast.walk(added):
            ast.copy_location(part, node)
        node.body.insert(0, added.body[1])
        return [added.body[0], node]

    visit_While = visit_For

    def visit_Import(self, node: ast.Import) -> ast.AST:
        METER.imported |= {alias.name.partition(".")[0] for alias in node.names}
        return node

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.AST:
        METER.imported |= set() if node.level else {str(node.module).partition(".")[0]}
        return node


def is_the_users_code(file: str) -> bool:
    libraries = [sysconfig.get_path("stdlib"), *site.getsitepackages(), str(Path(__file__).parents[2])]
    path = Path(file)
    return "site-packages" not in path.parts and not any(map(path.is_relative_to, libraries))


@contextmanager
def imports_metered(*folders: Path) -> Iterator[None]:
    """The training loop is often in another file than the script."""
    execute = SourceFileLoader.exec_module

    def metered(loader: SourceFileLoader, module: ModuleType) -> None:
        if not (any(map(Path(loader.path).is_relative_to, folders)) and is_the_users_code(loader.path)):
            return execute(loader, module)
        tree = Metered().visit(ast.parse(loader.get_data(loader.path), loader.path))
        vars(module)[NAME] = METER
        exec(compile(tree, loader.path, "exec", dont_inherit=True), vars(module))

    with patch.object(SourceFileLoader, "exec_module", metered):
        yield
