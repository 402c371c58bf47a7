"""What was seen of one model's training."""

import statistics
from collections.abc import Container
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from ..crash import Crash
from ..operations import Location, Operation, base_of
from ..weights import is_a_single_recurrent_layer
from .alignment import Alignment, best_of
from .books import Books
from .built import Load
from .evaluations import Evaluations
from .invocations import Invocation
from .meter import METER
from .readings import Readings
from .scoring import Scoring
from .tallies import Tallies
from .variables import users_modules, variables_in


@dataclass(frozen=True)
class Batch:
    """One forward pass, in full."""

    operations: list[Operation]
    invocations: list[Invocation]  # those that led to the loss
    scoring: Scoring
    alignments: list[Alignment]
    tensors: dict[str, Tensor]  # the script's, at the backward pass
    rounds: dict[str, int]  # that the script's loops would make, by their place

    @cached_property
    def alignment(self) -> Alignment | None:
        return best_of(self.alignments)

    @cached_property
    def size(self) -> int:
        """The numbers that it keeps alive."""
        return sum(x.numel() for operation in self.operations for x in operation.outputs if x._base is None)

    @cached_property
    def lookups(self) -> list[Operation]:
        return [operation for operation in self.operations if operation.name == "embedding" and operation.args[1:]]

    def head_and_tables(self) -> list[Tensor]:
        """The output layer's matrix, and then the table of the ids that it goes on from, if it has one."""
        head = self.scoring.heads[-1]
        bases = map(base_of, head.inputs)
        matrices: list[Tensor] = [
            x for x in bases if isinstance(x, nn.Parameter) and x.dim() == 2 and self.scoring.classes in x.shape
        ]
        lookups = [op for op in self.lookups if op.index < head.index]
        if self.alignment:
            lookups = [op for op in lookups if op.args[0] is self.alignment.read[-1]]
        tables = [op.args[1] for op in lookups if self.alignment or len(op.args[1]) == self.scoring.classes]
        return matrices[:1] and matrices[:1] + tables[-1:]


@dataclass(frozen=True)
class Backward:
    location: Location | None
    in_evaluation: Invocation | None  # a call that led to it with dropout off
    is_finite: bool = True  # its loss
    follows_a_waste: bool = False  # the gradients of the pass before were cleared without an update


@dataclass(frozen=True)
class Update:
    location: Location | None
    weights: set[Tensor]  # that the optimizer holds
    has_gradients: bool
    is_stale: bool  # some of the gradients were there at the update before
    rates: tuple[float, ...]  # one for each group of weights
    optimizer: torch.optim.Optimizer | None

    def replaces_the_optimizer_of(self, earlier: Update) -> bool:
        old, new = earlier.optimizer, self.optimizer
        return bool(old and old.state and new is not old and type(new) is type(old) and self.weights == earlier.weights)


@dataclass(frozen=True)
class Clip:
    location: Location | None
    has_gradients: bool
    limit: float
    scaler: torch.amp.GradScaler | None  # that has scaled the gradients, and not yet unscaled them


@dataclass(frozen=True)
class Draw:
    """What `multinomial` or the like was given, and the settings in the function that called it."""

    slope: float | None  # of the log-probabilities against the logits
    kept: int | None  # tokens that could come
    temperature: float | None
    top_k: float | None
    takes_logits_for_chances: bool = False
    is_even: bool = False  # it was given no chances


@dataclass
class Prediction:
    """A call of the model after its training, and what was done with the logits."""

    ids: Tensor | None
    best: int  # the token that the last position named
    decoy: int  # and the one that every other position did
    runners_up: list[int]  # of the last position
    offers_the_end: bool  # the first of those is the token that ends a text
    site: Location | None
    has_dropout_on: bool
    forgets: bool  # no cache came with the ids, and no state or the same as last time
    goes_on: bool  # from the recurrent state in which the call before ended
    stranger: nn.Module | None  # the model, if it is a new one that got no weights
    node: torch.autograd.graph.Node | None  # behind its logits, for as long as they may yet lead to a loss
    pick: Location | None = None  # of the operation that chose a token
    draw: Draw | None = None
    softmax: Location | None = None
    leaves_no_token: bool = False  # every logit that it got was minus infinity
    unread: Tensor | None = None  # its result, until something uses it

    @cached_property
    def tokens(self) -> list[int]:
        return [] if self.ids is None else self.ids.flatten().tolist()


@dataclass
class Run:
    events: list[Backward | Update | Clip] = field(default_factory=list)
    batches: list[Batch] = field(default_factory=list)  # the first few
    start: dict[Tensor, Tensor] = field(default_factory=dict)  # each weight that a gradient reached, and its values
    moved: set[Tensor] = field(default_factory=set)  # those of them that changed from one backward pass to the next
    optimizers: list[torch.optim.Optimizer] = field(default_factory=list)
    scored_with_dropout: list[Invocation] = field(default_factory=list)  # calls that led to no loss
    is_complete: bool = False  # it was watched until it ended, or for long enough that an update was due
    step_times: list[float] = field(default_factory=list)
    has_dropout: bool = False  # as the model was then: the script may change it later
    crash: Crash | None = None  # in the statement that trained
    was_cut_anywhere: bool = False  # the watch ended by the clock, perhaps in the middle of a text
    has_ended: bool = False  # the script has
    later_errors: list[BaseException] = field(default_factory=list)
    predictions: list[Prediction] = field(default_factory=list)
    readings: Readings = field(default_factory=Readings)
    evaluations: Evaluations = field(default_factory=Evaluations)
    tallies: Tallies = field(default_factory=Tallies)
    rereading: Location | None = None  # of a recurrent layer that reads one prompt twice over
    overwrite: Location | None = None  # where a sampler writes into the text that batches are cut from
    line: str | None = None  # the innermost of the user's own, at the first backward pass
    loaders: list[DataLoader | None] = field(default_factory=list)  # the one that fed each backward pass
    scopes: list[dict[str, Any]] = field(default_factory=list)  # the variables of the user's code that trained
    loads: list[Load] = field(default_factory=list)
    books: Books = field(default_factory=Books)

    @property
    def loader(self) -> DataLoader | None:
        return statistics.mode(self.loaders) if self.loaders else None

    @property
    def held(self) -> set[Tensor]:
        """By any optimizer, whether or not it steps."""
        return {weight for each in self.optimizers for group in each.param_groups for weight in group["params"]}

    @property
    def kind(self) -> list:
        """The line that trains, and the classes that it calls."""
        classes = [{type(call.module) for call in batch.invocations} for batch in self.batches[:1]]
        return [event.location for event in self.events[:1]] + classes

    @property
    def steps(self) -> int:
        return len(self.step_times)

    @property
    def seconds_a_step(self) -> float:
        """Some steps also evaluate, or are recorded."""
        return min((after - before for before, after in pairwise(self.step_times)), default=0)

    @property
    def alignments(self) -> list[Alignment]:
        return [batch.alignment for batch in self.batches if batch.alignment]

    @cached_property
    def variables(self) -> dict[str, Any]:
        """By path, such as `data.val_set`."""
        return variables_in([*self.scopes, *METER.scopes.values(), users_modules()])

    @property
    def settled_predictions(self) -> list[Prediction]:
        return [each for each in self.predictions if not each.node]

    def settle_predictions(self, nodes: Container = ()) -> None:
        """A line that led to a loss, with these nodes behind it, was training. Samplers often record gradients too."""
        training = {each.site for each in self.predictions if each.node and each.node in nodes}
        self.predictions = [each for each in self.predictions if not (each.node and each.site in training)]
        for each in self.predictions:
            each.node = None

    def note_call_without_a_loss(self, call: Invocation) -> None:
        is_a_whole_model = not call.parent and call.runs_layers
        if is_a_whole_model and call.is_training and len(self.scored_with_dropout) < 10 and has_dropout(call.module):
            self.scored_with_dropout.append(call)

    def of_kind(self, kind: type) -> list:
        return [event for event in self.events if isinstance(event, kind)]


def has_dropout(model: nn.Module, switched_on: bool = False) -> bool:
    modules = (module for module in model.modules() if module.training or not switched_on)
    modules = (module for module in modules if not is_a_single_recurrent_layer(module))
    rates = (getattr(module, "p" if "Dropout" in type(module).__name__ else "dropout", 0) for module in modules)
    return any(isinstance(rate, float) and rate > 0 for rate in rates)
