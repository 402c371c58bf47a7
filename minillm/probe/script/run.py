"""What was seen of one model's training."""

from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor, nn

from ..crash import Crash
from ..operations import Location, Operation
from .alignment import Alignment
from .invocations import Invocation
from .scoring import Scoring


@dataclass(frozen=True)
class Batch:
    """One forward pass, in full."""

    operations: list[Operation]
    invocations: list[Invocation]  # those that led to the loss
    scoring: Scoring
    alignments: list[Alignment]

    @cached_property
    def alignment(self) -> Alignment | None:
        """The one under which the labels are the ids, moved by some number of places."""
        for shift in (1, 0, 2, -1):
            best = max(self.alignments, key=lambda alignment: alignment.share(shift), default=None)
            if best and best.share(shift) > 0.9:
                return best
        return None


@dataclass(frozen=True)
class Backward:
    location: Location | None
    in_evaluation: Invocation | None  # a call that led to it with dropout off


@dataclass(frozen=True)
class Update:
    location: Location | None
    weights: set[Tensor]  # that the optimizer holds
    has_gradients: bool
    is_stale: bool  # some of the gradients were there at the update before


@dataclass(frozen=True)
class Clip:
    location: Location | None
    has_gradients: bool
    limit: float


@dataclass
class Run:
    events: list[Backward | Update | Clip] = field(default_factory=list)
    batches: list[Batch] = field(default_factory=list)  # the first few
    start: dict[Tensor, Tensor] = field(default_factory=dict)  # each weight that a gradient reached, and its values
    optimizers: list[torch.optim.Optimizer] = field(default_factory=list)
    scored_with_dropout: list[Invocation] = field(default_factory=list)  # calls that led to no loss
    is_complete: bool = False  # it was watched until it ended, or for long enough that an update was due
    steps: int = 0
    crash: Crash | None = None  # in the statement that trained

    def of_kind(self, kind: type) -> list:
        return [event for event in self.events if isinstance(event, kind)]


def has_dropout(model: nn.Module) -> bool:
    rates = (getattr(module, "p" if "Dropout" in type(module).__name__ else "dropout", 0) for module in model.modules())
    return any(isinstance(rate, float) and rate > 0 for rate in rates)
