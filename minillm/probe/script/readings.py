"""Notes what the model has read whenever the script prints a held-out score."""

import builtins
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

from torch import Tensor

from .. import guesses
from ..operations import Location, caller
from .meter import METER

MOST_LOOKUPS = 5000  # that are kept


@dataclass
class Readings:
    """Only of the first table of tokens that the model looks into: a decoder may read its own guesses."""

    table: Tensor | None = None
    recent: list[tuple[Tensor, Any]] = field(default_factory=list)  # ids, and the step of a backward pass for each
    trained: list[list[Tensor]] = field(default_factory=list)  # the lookups of each backward pass
    scored: list[tuple[Location | None, list[Tensor]]] = field(default_factory=list)  # and those before each print
    toss: str | None = None  # the place of one for teacher forcing that went into such a score

    @property
    def are_all_alike(self) -> bool:
        """Of the backward passes. Only one of a large model's is recorded in full, but all are here."""
        first, *rest = self.trained
        alike = (len(each) == len(first) and all(map(Tensor.equal, first, each, strict=True)) for each in rest)
        return bool(first) and all(alike)

    def note_lookup(self, ids: Tensor, table: Tensor, result: Tensor) -> None:
        if self.table is None and result.requires_grad and not _are_positions(ids):
            self.table = table
        if table is self.table and len(self.recent) < MOST_LOOKUPS:
            self.recent.append((ids.clone(), result.grad_fn))  # the script may fill one buffer again and again

    def note_backward(self, nodes: set[Any]) -> None:
        self.trained.append([ids for ids, node in self.recent if node in nodes])
        self.recent = []

    def note_print(self, text: str, location: Location | None) -> None:
        if self.recent and guesses.HELD_OUT_SCORE.search(text):
            self.scored.append((location, [ids for ids, _ in self.recent]))
            self.recent, self.toss = [], self.toss or METER.toss


def _are_positions(ids: Tensor) -> bool:
    return any(size > 1 and (ids.diff(dim=axis) == 1).all() for axis, size in enumerate(ids.shape))


@contextmanager
def prints_observed(current: Callable[[], Readings]) -> Iterator[None]:
    write = builtins.print

    def observed(*args: Any, **kwargs: Any) -> None:
        current().note_print(" ".join(each for each in args if isinstance(each, str)), caller(sys._getframe(1)))
        write(*args, **kwargs)

    with patch.object(builtins, "print", observed):
        yield
