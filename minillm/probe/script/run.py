"""What was seen of one model's training."""

from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor, nn

from ..crash import Crash
from ..operations import Location, Operation, base_of, tensors_in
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
            if best and best.fits(shift):
                return best
        return None

    def head_and_tables(self) -> list[Tensor]:
        """The output layer's matrix, and then the table of the ids that it goes on from, if it has one."""
        head = self.scoring.heads[-1]
        bases = map(base_of, tensors_in((head.args, head.kwargs)))
        matrices: list[Tensor] = [
            x for x in bases if isinstance(x, nn.Parameter) and x.dim() == 2 and self.scoring.classes in x.shape
        ]
        lookups = [op for op in self.operations[: head.index] if op.name == "embedding" and len(op.args) > 1]
        if self.alignment:
            lookups = [op for op in lookups if op.args[0] is self.alignment.read[-1]]
        tables = [op.args[1] for op in lookups if self.alignment or len(op.args[1]) == self.scoring.classes]
        return matrices[:1] and matrices[:1] + tables[-1:]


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
    moves: bool  # its learning rate is not 0


@dataclass(frozen=True)
class Clip:
    location: Location | None
    has_gradients: bool
    limit: float


@dataclass(frozen=True)
class Draw:
    """What `multinomial` was given, and the settings in the function that called it."""

    slope: float | None  # of the log-probabilities against the logits
    kept: int | None  # tokens that could come
    temperature: float | None
    top_k: float | None


@dataclass
class Prediction:
    """A call of the model after its training, and what was done with the logits."""

    ids: Tensor | None
    best: int  # the token that the last position named
    decoy: int  # and the one that every other position did
    site: Location | None
    has_dropout_on: bool
    forgets: bool  # no cache came with the ids, and no state or the same as last time
    may_lead_to_a_loss: bool = field(default_factory=torch.is_grad_enabled)
    pick: Location | None = None  # of the operation that chose a token
    draw: Draw | None = None
    softmax: Location | None = None
    unread: Tensor | None = None  # its result, until something uses it


@dataclass
class Run:
    events: list[Backward | Update | Clip] = field(default_factory=list)
    batches: list[Batch] = field(default_factory=list)  # the first few
    start: dict[Tensor, Tensor] = field(default_factory=dict)  # each weight that a gradient reached, and its values
    optimizers: list[torch.optim.Optimizer] = field(default_factory=list)
    scored_with_dropout: list[Invocation] = field(default_factory=list)  # calls that led to no loss
    is_complete: bool = False  # it was watched until it ended, or for long enough that an update was due
    steps: int = 0
    has_dropout: bool = False  # as the model was then: the script may change it later
    crash: Crash | None = None  # in the statement that trained
    predictions: list[Prediction] = field(default_factory=list)

    @property
    def settled_predictions(self) -> list[Prediction]:
        return [each for each in self.predictions if not each.may_lead_to_a_loss]

    def of_kind(self, kind: type) -> list:
        return [event for event in self.events if isinstance(event, kind)]


def has_dropout(model: nn.Module, switched_on: bool = False) -> bool:
    modules = (module for module in model.modules() if module.training or not switched_on)
    rates = (getattr(module, "p" if "Dropout" in type(module).__name__ else "dropout", 0) for module in modules)
    return any(isinstance(rate, float) and rate > 0 for rate in rates)
