"""The calls by which a script got its logits, and which of their arguments are the ids and the source."""

from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor, nn

from ..operations import Operation
from .alignment import as_ids, trailing_runs
from .invocations import Invocation
from .run import Batch

Unit = Invocation | Operation


def is_among(x: Tensor, tensors: list[Tensor]) -> bool:
    return any(x is other for other in tensors)


@dataclass
class Program:
    batch: Batch
    _ways: dict[int, list[Unit]] = field(default_factory=dict)

    @cached_property
    def units(self) -> list[Unit]:
        """Whole calls where they give the logits or lead up to them, and single operations between those."""
        scoring, invocations = self.batch.scoring, self.batch.invocations
        logits = {x for operation in [*scoring.heads, *scoring.between] for x in operation.outputs if x.dim() > 1}

        def is_whole(each: Invocation) -> bool:
            return not logits.isdisjoint(each.outputs) or not any(map(each.ran, scoring.heads))

        calls: list[Invocation] = []
        for each in filter(is_whole, invocations):
            if not calls or each.start >= calls[-1].end:
                calls.append(each)
        covered = {index for each in calls for index in range(each.start, each.end)}
        loose = [operation for operation in self.batch.operations if operation.index not in covered]
        return sorted([*calls, *loose], key=lambda step: step.start if isinstance(step, Invocation) else step.index)

    @property
    def heads(self) -> list[Operation]:
        """Of one pass over the ids."""
        rows = self.batch.alignment
        return self.batch.scoring.heads[: len(rows.read) if rows else None]

    @cached_property
    def ends(self) -> list[Unit]:
        """Those that ran the output layer, or added its bias."""
        heads = list(map(self._with_its_bias, self.heads))
        return [
            unit
            for unit in self.units
            if (any(map(unit.ran, heads)) if isinstance(unit, Invocation) else unit in heads)
        ]

    def _with_its_bias(self, head: Operation) -> Operation:
        sums = (op for op in self.batch.scoring.between if op.name == "add" and head in op.parents)
        return next((op for op in sums if any(isinstance(x, nn.Parameter) for x in op.inputs)), head)

    def leading_to(self, count: int) -> list[Unit]:
        """The units that so many ends depend on. What no weight went into is taken as given."""
        if count not in self._ways:
            ends, wanted, found = set(self.ends[:count]), set[int](), []
            for unit in reversed(self.units):
                if unit in ends or any(id(x) in wanted for x in unit.outputs):
                    wanted |= {id(x) for x in unit.inputs if x.requires_grad}
                    found.append(unit)
            self._ways[count] = found[::-1]
        return self._ways[count]

    @cached_property
    def tokens(self) -> list[Tensor]:
        """The given tensors that could be ids, in the order of their use."""
        given = {id(x): x for unit in self.leading_to(len(self.ends)) for x in unit.inputs if not x.requires_grad}
        return [x for x in given.values() if as_ids(x) is not None]

    @cached_property
    def slots(self) -> list[Tensor]:
        """Where the new ids go: into one tensor, or into one for each step."""
        alignment = self.batch.alignment
        if len(self.ends) > 1:
            pairs = zip(self.ends, alignment.read if alignment else [], strict=False)
            found = [x for end, ids in pairs for x in [x for x in end.inputs if _holds(x, ids)][:1]]
            return found if len(found) == len(self.ends) else []
        grids = [x for x in self.tokens if ids_in(x).dim() in (1, 2) and ids_in(x).max() > 1]
        aligned = [x for x in grids if alignment and _holds(x, alignment.read[0])]
        return (aligned or self._in_the_outputs_table() or self._looked_up(grids))[-1:]

    def _in_the_outputs_table(self) -> list[Tensor]:
        """A toy's rows are too short to be lined up with their labels, and may look like a mask or like positions."""
        scoring = self.batch.scoring
        read = [op.args[0] for op in self.batch.lookups if len(op.args[1]) == scoring.classes]
        return [x for x in read if is_among(x, self.tokens) and x.dim() in (1, 2) and max(x.shape) <= 4]

    def _looked_up(self, grids: list[Tensor]) -> list[Tensor]:
        """Not labels, masks or positions."""
        lookups = (op for op in self.batch.operations if op.name in ("embedding", "one_hot") and op.args)
        steps = [step for lookup in lookups for step in lookup.ancestors(lambda op: not op.outputs[0].requires_grad)]
        read = [x for x in grids if x.is_floating_point() or any(step.uses(x) for step in steps)]
        counts_up = [x for x in read if any(ids_in(x).diff(dim=n).eq(1).all() for n in _long_axes(ids_in(x)))]
        return [x for x in read if not is_among(x, counts_up)] or read[:1]

    @cached_property
    def _other_ids(self) -> Tensor | None:
        grids = [x for x in self.tokens if x.dim() == 2 and not x.is_floating_point() and not is_among(x, self.slots)]
        found = self._looked_up([x for x in grids if x.max() > 1]) if len(self.ends) == 1 and self.slots else []
        return found[0] if found else None

    @cached_property
    def source(self) -> Tensor | None:
        other = self._other_ids
        return other if other is not None and len(self.by_rows(other)) == self.shape[0] else None

    @cached_property
    def is_time_first(self) -> bool | None:
        """Of the tensor that holds the ids, if the labels show it, or the axis that it shares with a source."""
        alignment, other = self.batch.alignment, self._other_ids
        if len(self.slots) != 1 or (ids := ids_in(self.slots[0])).dim() == 1:
            return None
        if alignment and _holds(self.slots[0], alignment.read[0]):
            return not ids.cpu().equal(alignment.ids)
        return True if other is not None and len(other) != len(ids) and other.size(1) == ids.size(1) else None

    def by_rows(self, x: Tensor) -> Tensor:
        return ids_in(x).T if self.is_time_first else torch.atleast_2d(ids_in(x))

    @cached_property
    def shape(self) -> tuple[int, int]:
        """The recorded B and T."""
        if len(self.ends) > 1:
            return ids_in(self.slots[0]).numel(), len(self.slots)
        rows, length = self.by_rows(self.slots[0]).shape
        return rows, length

    @cached_property
    def row(self) -> int:
        """The one whose masks and states stand for every new row's: a long one, if possible with a padded source."""
        if len(self.ends) > 1:
            return 0
        merit = (~trailing_runs(self.by_rows(self.slots[0]))).sum(dim=1).clamp(max=8)
        if self.source is not None:
            merit += 4 * trailing_runs(self.by_rows(self.source))[:, -1]
        return int(merit.argmax())

    @property
    def clarity(self) -> tuple[bool, int]:
        """Whether its labels show its layout, and how many of its axes can be told apart by their size."""
        source = [] if self.source is None else [self.by_rows(self.source).size(1)]
        return bool(self.batch.alignment), len({*self.shape, *source}) if self.slots else 0


def ids_in(x: Tensor) -> Tensor:
    return x.argmax(dim=-1) if x.is_floating_point() else x


def _long_axes(x: Tensor) -> list[int]:
    return [axis for axis, size in enumerate(x.shape) if size > 1]


def _holds(x: Tensor, read: Tensor) -> bool:
    """Whether these are the ids that were read, in any layout."""
    if x.requires_grad or (ids := as_ids(x)) is None or ids.numel() != read.numel():
        return False
    return ids.flatten().equal(read.flatten()) or (ids.dim() == 2 and ids.T.flatten().equal(read.flatten()))
