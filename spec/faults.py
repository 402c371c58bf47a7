"""The gallery of faults: bugs that people really write, each with the claim that must catch it."""

import inspect
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from types import CodeType


@dataclass(frozen=True)
class Fault:
    """In the function `where`, the text `right` becomes `wrong` for the length of one test."""

    name: str
    claim: str
    where: str
    right: str
    wrong: str
    backend: str = "formula"  # for a claim that takes one

    def function(self):
        return inspect.unwrap(resolve_name(f"minillm.{self.where}"))

    def code(self):
        function = self.function()
        source = inspect.getsource(function)
        if source.count(self.right) != 1:
            raise LookupError(f"the fault {self.name} is stale: {self.where} should contain {self.right!r} once")
        path = Path(inspect.getfile(function))
        module = path.read_text(encoding="utf-8").replace(source, source.replace(self.right, self.wrong))
        return next(
            code for code in _within(compile(module, path, "exec")) if code.co_qualname == function.__qualname__
        )


def _within(code):
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield inner
            yield from _within(inner)


FAULTS = []
