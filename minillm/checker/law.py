"""How a law ends. It returns what it saw hold, or raises one of these."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..probe.crash import Crash
from .report import Result

if TYPE_CHECKING:
    from .subject import Subject


class Verdict(Exception):
    verdict: str

    def __init__(self, message: str, location: str | None = None, **details: str | None) -> None:
        super().__init__(message)
        self.details: dict[str, Any] = {"message": message, "location": location, **details}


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
            return Result(self.name, ending.verdict, **ending.details)
        except Crash as crash:
            message = f"the model raised {crash}{model.conditions()}"
            return Result(self.name, "not checked", message, crash.location, crashed=True)


LAWS: dict[str, Law] = {}


def law(name: str, follows_from: tuple[str, ...] = ()) -> Callable:
    """Makes a function a law.

    One fault gets one failure: if a law in `follows_from` fails too, that one is reported and this one is not.
    """

    def register(test: Callable[["Subject"], str]) -> Callable:
        LAWS[name] = Law(name, test, follows_from)
        return test

    return register
