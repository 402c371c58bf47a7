"""Notes the batches that a script scores without gradients."""

import sys
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..graph import RECURRENT, is_carried, state_given
from ..operations import Location, caller, tensors_in
from .alignment import Alignment, best_of, of_one_head
from .meter import METER
from .scoring import LOSSES, UNSCORED, reduction_in

MOST_KEPT = 12  # batches


@dataclass
class Evaluation:
    lookups: list[Tensor] = field(default_factory=list)
    start: Tensor | None = None  # the state that the first recurrent layer was given
    ends: list[Tensor] = field(default_factory=list)  # and those that it returned
    labels: Tensor | None = None
    ignores: int = -100
    toss: str | None = None  # the place of one for teacher forcing
    is_reduced: bool = False  # or a mask may yet leave some labels out
    location: Location | None = None  # of the loss

    @cached_property
    def alignment(self) -> Alignment | None:
        if (labels := self.labels) is None:
            return None
        counts = labels != self.ignores
        parts = labels.masked_fill(~counts, UNSCORED), labels.masked_fill(counts, UNSCORED)
        grids = (ids for ids in reversed(self.lookups) if ids.numel() == labels.numel())
        return best_of([each for ids in grids for each in of_one_head(ids, *parts)])

    def goes_on_from(self, earlier: Evaluation) -> bool:
        return self.start is not None and is_carried(self.start, earlier.ends)


@dataclass
class Evaluations:
    seen: list[Evaluation] = field(default_factory=list)
    latest: Evaluation = field(default_factory=Evaluation)

    def note(self, name: str, args: tuple, kwargs: dict[str, Any], result: Any) -> None:
        if len(self.seen) == MOST_KEPT or torch.is_grad_enabled():
            return
        latest = self.latest
        if name == "embedding":
            latest.lookups = [*latest.lookups[-3:], args[0].to("cpu", copy=True)]
        elif name in RECURRENT and latest.start is None:
            latest.start, latest.ends = state_given(args).clone(), list(tensors_in(result))[1:]
        elif name in LOSSES and args[1:] and not args[1].is_floating_point():
            latest.labels, latest.location = args[1].to("cpu", copy=True).long(), caller(sys._getframe(1))
            latest.ignores, latest.is_reduced = kwargs.get("ignore_index", -100), reduction_in(kwargs) != "none"
            latest.toss = METER.toss
            self.seen.append(latest)
            self.latest = Evaluation()
