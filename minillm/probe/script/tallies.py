"""Notes where a script compares its model's best tokens with the labels, and adds up the result with no mask."""

import sys
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ..operations import REARRANGING, Location, base_of, caller, tensors_in

_KEEPING = REARRANGING - {"getitem"} | {"int", "long", "double", "type", "cpu", "detach"}


@dataclass(frozen=True)
class Tally:
    comparison: str  # "eq" or "ne"
    reduction: str  # "sum" or "mean"


@dataclass
class Tallies:
    seen: dict[Location | None, tuple[Tally, set[int]]] = field(default_factory=dict)  # with the labels that it met
    best: Tensor | None = None
    matches: tuple[Tensor, str, Tensor] | None = None  # the latest result, its comparison, and its labels

    def note(self, name: str, args: tuple, result: Any) -> None:
        if name in ("argmax", "max") and args and args[0].is_floating_point():
            self.best = [*tensors_in(result)][-1]
        elif name in ("eq", "ne") and len(sides := list(tensors_in(args))) == 2:
            others = [x for x in sides if self.best is not None and base_of(x) is not base_of(self.best)]
            are_labels = len(others) == 1 and others[0].numel() == result.numel() > 1
            self.matches = (result, name, others[0]) if are_labels else None
        elif self.matches and args and args[0] is self.matches[0]:
            _, comparison, labels = self.matches
            if name in ("sum", "mean") and not result.dim():
                _, met = self.seen.setdefault(caller(sys._getframe(1)), (Tally(comparison, name), set()))
                met.update(labels.unique().tolist())
            elif name in _KEEPING:
                self.matches = result, comparison, labels
            elif isinstance(result, Tensor):  # a mask, perhaps in place
                self.matches = None
