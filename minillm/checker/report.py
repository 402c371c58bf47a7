"""What the checker found, as data and as plain text."""

import linecache
import textwrap
from dataclasses import asdict, dataclass
from pathlib import Path

WIDTH = 80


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

    @property
    def ok(self) -> bool:
        """`causal` must really have been checked."""
        return self.verdict == "pass" or (self.verdict != "fail" and not self.crashed and self.law != "causal")

    def __str__(self) -> str:
        parts = [_wrapped(f"{self.verdict.upper()} {self.law}: {self.message}", "")]
        if self.counterexample:
            parts.append(_wrapped(f"Smallest input found: {self.counterexample}"))
        if self.location:
            file, _, line = self.location.rpartition(":")
            parts.append(f"  At {_short(self.location)}")
            parts.append(_wrapped(linecache.getline(file, int(line)).strip(), "      ", "          "))
        if self.cause:
            parts.append(_wrapped(f"Usual cause: {self.cause}"))
        if self.snippet:
            parts += ["  To reproduce:", textwrap.indent(self.snippet, "      ")]
        return "\n".join(filter(None, parts))


@dataclass(frozen=True, repr=False)
class Report:
    model: str
    inferred: str
    results: tuple[Result, ...]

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
        return {"model": self.model, "ok": self.ok, "inferred": self.inferred, "results": results}

    def __repr__(self) -> str:
        details = [result for verdict in ("warn", "fail") for result in self.results if result.verdict == verdict]
        details[:0] = [result for result in self.results if result.crashed][:1]  # the others are likely the same
        table = [
            _wrapped("see below" if r in details else r.message, f"{r.verdict:<12}{r.law:<16}", " " * 28)
            for r in self.results
        ]
        failed = ", ".join(result.law for result in self.results if result.verdict == "fail")
        unconfirmed = ", ".join(result.law for result in self.results if not result.ok)
        problem = f"failed {failed}" if failed else f"{unconfirmed} could not be confirmed"
        summary = _wrapped(f"{self.model}: " + ("ok" if self.ok else f"NOT OK, {problem}"), "")
        return "\n\n".join([_wrapped(f"Inferred: {self.inferred}", ""), "\n".join(table), *map(str, details), summary])


def _wrapped(text: str, first: str = "  ", later: str = "    ") -> str:
    return textwrap.fill(text, WIDTH, initial_indent=first, subsequent_indent=later, break_on_hyphens=False)


def _short(location: str) -> str:
    location = location.rpartition("site-packages/")[2].removeprefix(f"{Path.cwd()}/")
    return location if len(location) <= WIDTH - 5 else f"...{location[8 - WIDTH :]}"
