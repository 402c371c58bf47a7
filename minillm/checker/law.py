"""How a law ends. It returns what it saw hold, or raises one of these."""

import linecache
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from torch import nn

from ..probe.crash import Crash
from ..report import Result

if TYPE_CHECKING:
    from ..probe.script.run import Run
    from .subject import Subject


class Verdict(Exception):
    verdict: str

    def __init__(self, message: str, location: str | None = None, **details: str | None) -> None:
        super().__init__(message)
        self.message, self.location, self.details = message, location, details

    def result(self, law: str, model: nn.Module | None) -> Result:
        running = getattr(self.location, "module", None)
        paths = (path for path, module in model.named_modules() if module is running) if model else iter(())
        path = next(paths, None)
        module = None if running is None else f"{path} ({type(running).__name__})" if path else type(running).__name__
        file, _, number = (self.location or ":0").rpartition(":")
        line = linecache.getline(file, int(number)).strip() or None
        details: dict[str, Any] = self.details | {"module": module, "line": line}
        return Result(law, self.verdict, self.message, self.location and str(self.location), **details)


class Broken(Verdict):
    verdict = "fail"


class Doubtful(Verdict):
    """Unusual, but it may be meant."""

    verdict = "warn"


class NotChecked(Verdict):
    """The law could not have failed, so it must not pass."""

    verdict = "not checked"


@dataclass(frozen=True)
class Law:
    name: str
    test: Callable[["Subject"], str]
    follows_from: tuple[str, ...]

    def judge(self, model: "Subject") -> Result:
        if self.name not in model.results:
            result = self._run(model)
            if result.verdict in ("fail", "warn"):
                roots = (LAWS[name].judge(model) for name in self.follows_from)
                if root := next(
                    (r for r in roots if r.verdict == "fail" or (r.law, r.verdict) == ("causal", "warn")), None
                ):
                    result = Result(self.name, "not checked", f"it cannot hold until {root.law} does")
            model.results[self.name] = result
        return model.results[self.name]

    def _run(self, model: "Subject") -> Result:
        try:
            model.doubt = 0.0
            model.set()
            return Result(self.name, "pass", self.test(model))
        except Verdict as ending:
            return ending.result(self.name, model.module)
        except Crash as crash:
            prevented = NotChecked(f"the model raised {crash}{model.conditions()}", crash.location)
            return replace(prevented.result(self.name, model.module), crashed=True)


LAWS: dict[str, Law] = {}


def law(name: str, follows_from: tuple[str, ...] = ()) -> Callable:
    """Makes a function a law.

    One fault gets one failure: if a law in `follows_from` fails too, that one is reported and this one is not.
    """

    def register(test: Callable[["Subject"], str]) -> Callable:
        LAWS[name] = Law(name, test, follows_from)
        return test

    return register


@dataclass(frozen=True)
class StepLaw:
    name: str
    test: Callable[["Run", nn.Module], str]
    follows_from: tuple[str, ...]  # laws of the model

    def judge(self, run: "Run", model: nn.Module, known: dict[str, Result]) -> Result:
        try:
            return Result(self.name, "pass", self.test(run, model))
        except Verdict as ending:
            result = ending.result(self.name, model)
        root = next((name for name in self.follows_from if name in known and known[name].verdict == "fail"), None)
        return Result(self.name, "not checked", f"it cannot hold until {root} does") if root else result


STEP_LAWS: dict[str, StepLaw] = {}


def step_law(name: str, follows_from: tuple[str, ...] = ()) -> Callable:
    """A law on what was seen of a script. One with the name of a model's law takes its place."""

    def register(test: Callable[["Run", nn.Module], str]) -> Callable:
        STEP_LAWS[name] = StepLaw(name, test, follows_from)
        return test

    return register
