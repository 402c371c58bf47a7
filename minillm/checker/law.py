"""How a law ends. It returns what it saw hold, or raises one of these.

A finding that no other fault could explain is yielded instead, and the law goes on.
"""

import linecache
from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from ..errors import InputError, is_out_of_memory
from ..probe.crash import Crash, one_line
from ..report import OUR_FAULT, Result
lazy from ..probe.script.rewriting import is_the_users_code
lazy from ..probe.script.run import Run
lazy from .subject import Subject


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
        details: dict[str, Any] = self.details | {"module": module, "line": _text_at(self.location)}
        return Result(law, self.verdict, self.message, self.location and str(self.location), **details)


class Broken(Verdict):
    verdict = "fail"


class Doubtful(Verdict):
    """Unusual, but it may be meant."""

    verdict = "warn"


class NotChecked(Verdict):
    """The law could not have failed, so it must not pass."""

    verdict = "not checked"


Findings = Generator[Verdict, None, str]


def _outcome(name: str, test: Callable[[], str | Findings], model: nn.Module, root: Callable[[], str | None]) -> Result:
    """`root` names a failed law that explains what this one raises."""
    found = []
    try:
        outcome = test()
        while not isinstance(outcome, str):
            found.append(next(outcome).result(name, model))
        ending = Result(name, "pass", outcome)
    except StopIteration as stop:
        ending = Result(name, "pass", stop.value)
    except Verdict as verdict:
        ending = verdict.result(name, model)
        if ending.is_a_finding and (cause := root()):
            ending = Result(name, "not checked", f"it cannot hold until {cause} does")
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        if isinstance(error, Crash | InputError) or is_out_of_memory(error):
            raise
        ending = Result(name, "not checked", f"{OUR_FAULT} {one_line(error)}")  # the other laws still count
    return Result.of([ending, *found])


@dataclass(frozen=True)
class Law:
    name: str
    test: Callable[[Subject], str | Findings]
    follows_from: tuple[str, ...]

    def judge(self, model: Subject) -> Result:
        if self.name not in model.results:
            try:
                model.doubt = 0.0
                model.set()
                result = _outcome(self.name, lambda: self.test(model), model.module, lambda: self._root(model))
            except Crash as crash:
                prevented = NotChecked(f"the model raised {crash}{model.conditions()}", crash.location)
                result = replace(prevented.result(self.name, model.module), crashed=True)
            model.results[self.name] = result
        return model.results[self.name]

    def _root(self, model: Subject) -> str | None:
        roots = (LAWS[name].judge(model) for name in self.follows_from)
        return next((r.law for r in roots if r.verdict == "fail" or (r.law, r.verdict) == ("causal", "warn")), None)


LAWS: dict[str, Law] = {}


def law(name: str, follows_from: tuple[str, ...] = ()) -> Callable:
    """Makes a function a law.

    One fault gets one failure: if a law in `follows_from` fails too, that one is reported and this one is not.
    """

    def register(test: Callable[[Subject], str | Findings]) -> Callable:
        LAWS[name] = Law(name, test, follows_from)
        return test

    return register


@dataclass(frozen=True)
class StepLaw:
    name: str
    test: Callable[[Run, nn.Module], str | Findings]
    follows_from: tuple[str, ...]  # laws of the model

    def judge(self, run: Run, model: nn.Module, known: dict[str, Result]) -> Result:
        roots = (name for name in self.follows_from if name in known and known[name].verdict == "fail")
        result = _outcome(self.name, lambda: self.test(run, model), model, lambda: next(roots, None))
        return _on_the_users_line(result, run.line) if run.line else result


def _on_the_users_line(result: Result, line: str) -> Result:
    """A trainer's own line is of no use to those who called it."""
    if result.location and not is_the_users_code(result.location):
        result = replace(result, location=line, line=_text_at(line))
    return replace(result, others=tuple(_on_the_users_line(other, line) for other in result.others))


def _text_at(location: str | None) -> str | None:
    file, _, number = (location or ":0").rpartition(":")
    return linecache.getline(file, int(number)).strip() or None


STEP_LAWS: dict[str, StepLaw] = {}


def step_law(name: str, follows_from: tuple[str, ...] = ()) -> Callable:
    """A law on what was seen of a script. One with the name of a model's law takes its place."""

    def register(test: Callable[[Run, nn.Module], str | Findings]) -> Callable:
        STEP_LAWS[name] = StepLaw(name, test, follows_from)
        return test

    return register
