"""What the checker found, as data and as plain text."""

import textwrap
from dataclasses import asdict, dataclass, replace
from pathlib import Path

WIDTH = 80
OUR_FAULT = "minillm itself raised"
GRAVITY = {"fail": 2, "warn": 1}


@dataclass(frozen=True)
class Result:
    law: str
    verdict: str  # "pass", "fail", "warn" or "not checked"
    message: str
    location: str | None = None  # "file:line"
    counterexample: str | None = None
    cause: str | None = None  # the usual one, which may not be this model's
    snippet: str | None = None  # fails in the same way, given `model`: whatever was passed to `check`
    crashed: bool = False  # it is not checked because the model raised
    module: str | None = None  # the one that was running at `location`
    line: str | None = None  # the source there
    others: tuple[Result, ...] = ()  # further findings of the same law, none graver

    @classmethod
    def of(cls, results: list[Result]) -> Result:
        """The gravest finding, with the others. Without any, the first result."""
        each = [replace(one, others=()) for result in results for one in (result, *result.others)]
        first, *rest = sorted(each, key=lambda result: -GRAVITY.get(result.verdict, 0))
        return replace(first, others=tuple(result for result in rest if result.is_a_finding))

    @property
    def is_a_finding(self) -> bool:
        return self.verdict in GRAVITY

    @property
    def ok(self) -> bool:
        """`causal` must really have been checked."""
        return self.verdict == "pass" or (self.verdict != "fail" and not self.crashed and self.law != "causal")

    def __str__(self) -> str:
        parts = [_wrapped(f"{self.verdict.upper()} {self.law}: {self.message}", "")]
        if self.counterexample:
            parts.append(_wrapped(f"Smallest input found: {self.counterexample}"))
        if self.location:
            place, inside = f"  At {_short(self.location)}", f"in {self.module}" if self.module else ""
            fits = len(place + inside) + 2 <= WIDTH
            parts += [f"{place}, {inside}"] if inside and fits else [place, _wrapped(inside, "    ")]
            parts.append(_wrapped(self.line or "", "      ", "          "))
        if self.cause:
            parts.append(_wrapped(f"Usual cause: {self.cause}"))
        if self.snippet:
            parts += ["  To reproduce:", textwrap.indent(self.snippet, "      ")]
        return "\n\n".join(["\n".join(filter(None, parts)), *map(str, self.others)])


@dataclass(frozen=True, repr=False)
class Report:
    model: str
    inferred: str
    results: tuple[Result, ...]
    description: str = ""  # what the model is made of

    @property
    def ok(self) -> bool:
        return all(result.ok for result in self.results)

    def __bool__(self) -> bool:
        """So that `assert minillm.check(model)` can fail."""
        return self.ok

    def __getitem__(self, law: str) -> Result:
        return {result.law: result for result in self.results}[law]

    def as_dict(self) -> dict:
        results = [asdict(result) for result in self.results]
        facts = {"model": self.model, "ok": self.ok, "inferred": self.inferred, "description": self.description}
        return facts | {"results": results}

    def _laws(self, verdict: str) -> list[Result]:
        return [result for result in self.results if result.verdict == verdict]

    def __repr__(self) -> str:
        """Findings first. The last line says what was not checked, so that "ok" is not read as "right"."""
        unconfirmed = [result for result in self._laws("not checked") if not result.ok]
        findings = [*self._laws("fail"), *self._laws("warn"), *unconfirmed[:1]]  # further crashes are likely the same
        findings += [each for each in self.results if each.ok and each.message.startswith(OUR_FAULT)]
        problem = f"{_names(unconfirmed)} could not be confirmed"
        problem = f"failed {_names(self._laws('fail'))}" if self._laws("fail") else problem
        verdict = f"ok, {len(self._laws('pass'))} laws held" if self.ok else f"NOT OK, {problem}"
        unchecked = ", ".join([*(result.law for result in self._laws("not checked")), "and whether it learns well"])
        lines = [
            f"Inferred: {self.inferred}",
            *([f"{self.model} is: {self.description}."] if self.description else []),
            f"{self.model}: {verdict}",
            f"Not checked: {unchecked}.",
        ]
        return "\n\n".join([*map(str, findings), "\n".join(_wrapped(line, "") for line in lines)])


def _names(results: list[Result]) -> str:
    return ", ".join(result.law for result in results)


def _wrapped(text: str, first: str = "  ", later: str = "    ") -> str:
    return textwrap.fill(text, WIDTH, initial_indent=first, subsequent_indent=later, break_on_hyphens=False)


def _short(location: str) -> str:
    location = location.rpartition("site-packages/")[2].removeprefix(f"{Path.cwd()}/")
    return location if len(location) <= WIDTH - 5 else f"...{location[8 - WIDTH :]}"
