"""A script's running totals of its losses, what it divides them by, and the weights that it sets aside.

bookkeeping.py makes the script call these methods. Each returns the value that it is given, so no result changes.
"""

import math
import operator
from collections import Counter, deque
from contextlib import suppress
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

from torch import Tensor, nn

from ..operations import tensors_in

RECENT = 8  # losses that a term is compared with


@dataclass(frozen=True)
class Loop:
    place: str
    outer: str | None  # the place of the loop around it
    trains: bool  # each of its rounds has a backward pass
    counters: tuple[str, ...]  # the names that it assigns to
    may_skip: bool  # it holds a `break`, `continue` or `return`


@dataclass(frozen=True)
class Total:
    loop: Loop
    rounds: int | None  # that the loop would make, if it were not ended early
    outer_rounds: int | None
    first_lap: int  # a lap is one run of the whole loop
    laps: int = 1
    value: float = 0
    terms: int = 0
    worth: float = 0  # in mean losses: a loss times the batch size is worth that many


@dataclass(frozen=True)
class Division:
    place: str
    names: tuple[str, ...]  # in the divisor
    loop: str | None  # the place of the innermost one around it
    is_followed_by_a_reset: bool  # in its periodic branch


@dataclass(frozen=True)
class Mean:
    total: Total
    divisor: float
    period: float | None  # of the branch that it stands in
    division: Division


@dataclass(frozen=True)
class Snapshot:
    name: str
    place: str
    end: str  # the last line of the branch that takes it


@dataclass
class Books:
    weights: dict[Tensor, Tensor] = field(default_factory=dict)  # its keys are those that are trained
    losses: deque[float] = field(default_factory=lambda: deque(maxlen=RECENT))
    lengths: dict[str, int] = field(default_factory=dict)
    laps: Counter = field(default_factory=Counter)
    totals: dict[tuple[str, str], Total] = field(default_factory=dict)
    means: list[Mean] = field(default_factory=list)
    snapshots: dict[Snapshot, bool] = field(default_factory=dict)  # and whether it shares the trained weights

    def enters(self, items: Any, place: str) -> Any:
        self.laps[place] += 1
        with suppress(Exception):  # the user's own __len__
            self.lengths[place] = operator.length_hint(items)
        return items

    def adds(self, term: Any, before: Any, name: str, *facts: Any) -> Any:
        """A total is followed only from 0, and for as long as every term is a multiple of a loss."""
        loop, value, old = Loop(*facts), _number(term), _number(before)
        total, lap = self.totals.pop((loop.place, name), None), self.laps[loop.place]
        if old == 0:
            rounds = None if loop.may_skip else self.lengths.get(loop.place) or None
            total = Total(loop, rounds, self.lengths.get(loop.outer or ""), lap)
        if total and _are_close(total.value, old) and (worth := self._worth(value)):
            grown: dict[str, Any] = {"value": old + value, "terms": total.terms + 1, "worth": total.worth + worth}
            self.totals[loop.place, name] = replace(total, laps=lap - total.first_lap + 1, **grown)
        return term

    def _worth(self, value: float) -> float | None:
        ratios = (value / loss for loss in reversed(self.losses) if 0 < loss < math.inf and 0 < value < math.inf)
        return next((r for r in ratios if _are_close(r, round(r)) or _are_close(1 / r, round(1 / r))), None)

    def divides(self, divisor: Any, dividend: Any, period: Any, *facts: Any) -> Any:
        value, count = _number(dividend), _number(divisor)
        for total in self.totals.values():
            if total.terms > 1 and _are_close(total.value, value) and count >= 1:
                self.means.append(Mean(total, count, period if type(period) is int else None, Division(*facts)))
        return divisor

    def sets_aside(self, value: Any, *facts: str) -> Any:
        parts = value.parameters() if isinstance(value, nn.Module) else tensors_in(value)
        if places := {part.data_ptr() for part in parts if not part.is_sparse}:
            self.snapshots[Snapshot(*facts)] = any(weight.data_ptr() in places for weight in self.weights)
        return value


def _number(value: Any) -> float:
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    return float(value) if isinstance(value, Real) else math.nan


def _are_close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-5)
