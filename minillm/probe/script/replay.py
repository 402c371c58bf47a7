"""Repeats the calls by which a script got its logits, on other ids."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..crash import Refusal
from ..operations import Operation, tensors_in, with_tensors
from .alignment import as_ids
from .invocations import Invocation
from .run import Batch

Step = Invocation | Operation


def _inputs(step: Step) -> list[Tensor]:
    return step.inputs if isinstance(step, Invocation) else list(tensors_in((step.args, step.kwargs)))


def _is_among(x: Tensor, tensors: list[Tensor]) -> bool:
    return any(x is other for other in tensors)


@dataclass
class Replay:
    """Whatever else the calls were given, such as masks and states, is cut to the new batch's size and length."""

    batch: Batch

    @cached_property
    def units(self) -> list[Step]:
        """Whole calls where they give the logits or lead up to them, and single operations between those."""
        scoring, invocations = self.batch.scoring, self.batch.invocations
        logits = [x for operation in [*scoring.heads, *scoring.between] for x in operation.outputs if x.dim() > 1]

        def is_whole(each: Invocation) -> bool:
            gives_logits = any(_is_among(x, logits) for x in each.outputs)
            return gives_logits or not any(map(each.ran, scoring.heads))

        calls: list[Invocation] = []
        for each in filter(is_whole, invocations):
            if not calls or each.start >= calls[-1].end:
                calls.append(each)
        covered = {index for each in calls for index in range(each.start, each.end)}
        loose = [operation for operation in self.batch.operations if operation.index not in covered]
        return sorted([*calls, *loose], key=lambda step: step.start if isinstance(step, Invocation) else step.index)

    @cached_property
    def ends(self) -> list[Step]:
        """Those that ran the output layer."""
        heads = self.batch.scoring.heads
        return [
            unit
            for unit in self.units
            if (any(map(unit.ran, heads)) if isinstance(unit, Invocation) else unit in heads)
        ]

    def program(self, ends: list[Step]) -> list[Step]:
        """The units that these depend on. What no weight went into is taken as given."""
        wanted, found = set[int](), []
        for unit in reversed(self.units):
            if unit in ends or any(id(x) in wanted for x in unit.outputs):
                wanted |= {id(x) for x in _inputs(unit) if x.requires_grad}
                found.append(unit)
        return found[::-1]

    @cached_property
    def tokens(self) -> list[Tensor]:
        """The given tensors that could be ids, in the order of their use."""
        given = {id(x): x for unit in self.program(self.ends) for x in _inputs(unit) if not x.requires_grad}
        return [x for x in given.values() if as_ids(x) is not None]

    @cached_property
    def slots(self) -> list[Tensor]:
        """Where the new ids go: into one tensor, or into one for each step."""
        alignment = self.batch.alignment
        if len(self.ends) > 1:
            pairs = zip(self.ends, alignment.read if alignment else [], strict=False)
            found = [x for end, ids in pairs for x in [x for x in _inputs(end) if _holds(x, ids)][:1]]
            return found if len(found) == len(self.ends) else []
        grids = [x for x in self.tokens if _ids(x).dim() == 2 and _ids(x).max() > 1]
        return [x for x in grids if alignment and _holds(x, alignment.read[0])][-1:] or self._looked_up(grids)[-1:]

    def _looked_up(self, grids: list[Tensor]) -> list[Tensor]:
        """Not labels, masks or positions."""
        lookups = (op for op in self.batch.operations if op.name in ("embedding", "one_hot") and op.args)
        steps = [step for lookup in lookups for step in lookup.ancestors(lambda op: not op.outputs[0].requires_grad)]
        read = [x for x in grids if x.is_floating_point() or any(step.uses(x) for step in steps)]
        counts_up = [x for x in read if any(_ids(x).diff(dim=axis).eq(1).all() for axis in (0, 1) if x.size(axis) > 1)]
        return [x for x in read if not _is_among(x, counts_up)] or read[:1]

    @cached_property
    def source(self) -> Tensor | None:
        grids = [x for x in self.tokens if x.dim() == 2 and not x.is_floating_point() and not _is_among(x, self.slots)]
        return (
            next(iter(self._looked_up([x for x in grids if x.max() > 1])), None)
            if len(self.ends) == 1 and self.slots
            else None
        )

    @cached_property
    def is_time_first(self) -> bool | None:
        """Of the tensor that holds the ids, if the labels show it."""
        alignment = self.batch.alignment
        if not alignment or len(self.slots) != 1 or not _holds(self.slots[0], alignment.read[0]):
            return None
        return not _ids(self.slots[0]).cpu().equal(alignment.ids)

    def by_rows(self, x: Tensor) -> Tensor:
        return _ids(x).T if self.is_time_first else _ids(x)

    @cached_property
    def shape(self) -> tuple[int, int]:
        """The recorded B and T."""
        if len(self.ends) > 1:
            return _ids(self.slots[0]).numel(), len(self.slots)
        rows, length = self.by_rows(self.slots[0]).shape
        return rows, length

    @cached_property
    def row(self) -> int:
        """The one with the least padding, whose masks and states stand for every new row's."""
        ids = self.by_rows(self.slots[0]) if len(self.ends) == 1 else torch.zeros(1, 1)
        return int((ids != ids[:, -1:]).sum(dim=1).argmax())

    def __call__(self, ids: Tensor, sources: Tensor | None = None) -> Any:
        (B, T), values = ids.shape, dict[int, Tensor]()
        if B > 1 and self.shape[0] == 1:
            raise Refusal("the script trains on one row at a time")
        if len(self.ends) > 1:
            self._require_room(T)
            for slot, column in zip(self.slots, ids.T, strict=False):
                values[id(slot)] = _like(slot, column.view(self._resized(_ids(slot), B, self.shape[1]).shape))
        else:
            values[id(self.slots[0])] = _like(self.slots[0], ids.T if self.is_time_first else ids)
        if sources is not None and self.source is not None:
            if sources.size(1) != self.by_rows(self.source).size(1):
                raise Refusal("the script's masks fit only a source of the recorded length")
            sources = sources[:, :T] if self._crops_the_source else sources
            values[id(self.source)] = _like(self.source, sources.T if self.is_time_first else sources)
        ends = self.ends[:T]
        results = [
            self._run(unit, values, B, T if len(self.ends) == 1 else self.shape[1]) for unit in self.program(ends)
        ]
        if len(self.ends) == 1:
            return results[-1]
        outputs = ([values[id(x)] for x in end.outputs if x.size(-1) == self.batch.scoring.classes] for end in ends)
        return torch.stack([found[0].reshape(B, -1) for found in outputs], dim=1)

    @cached_property
    def _crops_the_source(self) -> bool:
        """If it is as long as the ids, its masks cannot be told from theirs."""
        masks = [x for unit in self.program(self.ends) for x in _inputs(unit) if not x.requires_grad]
        others = [
            x for x in masks if x is not self.source and not _is_among(x, self.slots) and self.shape[1] in x.shape
        ]
        return self.source is not None and self.by_rows(self.source).size(1) == self.shape[1] and bool(others)

    def _run(self, unit: Step, values: dict[int, Tensor], B: int, T: int) -> Any:
        def current(x: Tensor) -> Tensor:
            if id(x) not in values:
                values[id(x)] = x if isinstance(x, torch.nn.Parameter) else self._resized(x.detach(), B, T)
            return values[id(x)]

        sizes = {self.shape[0] * self.shape[1]: B * T, self.shape[1]: T, self.shape[0]: B}
        if isinstance(unit, Invocation):
            arguments = {name: sizes.get(x, x) if type(x) is int and x > 1 else x for name, x in unit.arguments.items()}
            method = unit.module if unit.method == "forward" else getattr(unit.module, unit.method)
            result = method(*with_tensors(unit.extra, current), **with_tensors(arguments, current))
        else:
            is_reshaping = unit.name in ("view", "reshape")
            args = tuple(sizes.get(x, x) if is_reshaping and type(x) is int and x > 1 else x for x in unit.args)
            result = unit.function(*with_tensors(args, current), **with_tensors(unit.kwargs, current))
        values |= dict(zip(map(id, unit.outputs), tensors_in(result), strict=False))
        return result

    def _resized(self, x: Tensor, B: int, T: int) -> Tensor:
        (rows, length), axes = self.shape, list(x.shape)
        is_square_mask = x.dim() == 2 and axes == [length, length] and as_ids(x) is None and not x.equal(x.T)
        if rows in axes and not is_square_mask and (rows > 1 or x.dim() > 1):
            axis = axes.index(rows) if x.dim() != 3 or axes[1] != rows or rows == length else 1  # a state is (L, B, H)
            axis = 1 if self.is_time_first and axes[:2] == [rows, rows] else axis
            x, axes[axis] = x.index_select(axis, torch.full((B,), self.row, device=x.device)), 0
        is_a_state = x.is_floating_point() and x.dim() == 3 and self.shape[1] not in axes[:2] and not x.isinf().any()
        for axis in (axis for axis, size in enumerate(axes) if size == length and length != T and not is_a_state):
            self._require_room(T)
            x = x.narrow(axis, 0, T)
        is_lengths = axes == [0] and not x.is_floating_point() and (self.source is None or self._crops_the_source)
        return torch.full_like(x, T) if is_lengths and len(self.ends) == 1 else x.clone()

    def _require_room(self, T: int) -> None:
        if self.shape[1] < T:
            raise Refusal(f"the script's own batch has {self.shape[1]} positions")


def _ids(x: Tensor) -> Tensor:
    return x.argmax(dim=-1) if x.is_floating_point() else x


def _holds(x: Tensor, read: Tensor) -> bool:
    """Whether these are the ids that were read, in any layout."""
    if x.requires_grad or (ids := as_ids(x)) is None or ids.numel() != read.numel():
        return False
    return ids.flatten().equal(read.flatten()) or (ids.dim() == 2 and ids.T.flatten().equal(read.flatten()))


def _like(slot: Tensor, ids: Tensor) -> Tensor:
    return F.one_hot(ids, slot.size(-1)).to(slot.dtype) if slot.is_floating_point() else ids.to(slot.dtype).contiguous()
