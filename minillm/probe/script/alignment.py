"""Lines a step's labels up with the ids that its model read."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..guesses import MOST_LABELS
from ..operations import Operation
from .invocations import Invocation
from .scoring import UNSCORED, Scoring


@dataclass(frozen=True)
class Alignment:
    """The first three are (B, T)."""

    ids: Tensor
    labels: Tensor
    ignored: Tensor
    read: list[Tensor]  # the ids as the model got them: one tensor, or one a step

    def share(self, shift: int) -> float:
        """Of the labels that count, those that are the id `shift` places on. Padding would agree with any shift."""
        T = self.ids.size(1)
        places = torch.arange(T)[max(0, -shift) : max(0, T - shift)]
        labels, ids = self.labels[:, places], self.ids[:, places + shift]
        counts = (labels != UNSCORED) & ~trailing_runs(self.labels)[:, places]
        counts &= ~trailing_runs(self.ids)[:, places + shift] & (self.labels[:, places + shift] != UNSCORED)
        return float((labels == ids)[counts].float().mean()) if counts.sum() > 2 else 0.0

    def fits(self, shift: int) -> bool:
        return self.share(shift) > MOST_LABELS

    @property
    def _is_text(self) -> Tensor:
        """Where the label counts, and is no padding."""
        return (self.labels != UNSCORED) & ~trailing_runs(self.labels)

    def inner_ids(self) -> Tensor:
        """Those that neither start nor end a text."""
        return self.ids[:, 1:-1][self._is_text[:, 2:]]

    def last_labels(self) -> Tensor:
        """Of each row's text."""
        places = (self._is_text * torch.arange(self.labels.size(1))).argmax(dim=1, keepdim=True)
        return self.labels.gather(1, places).flatten()


def best_of(ways: list[Alignment]) -> Alignment | None:
    """The one under which the labels are the ids, moved by some number of places."""
    for shift in (1, 0, 2, -1):
        best = max(ways, key=lambda alignment: alignment.share(shift), default=None)
        if best and best.fits(shift):
            return best
    return None


def usual_ending(rows: list[Alignment]) -> int | None:
    """The token that ends most texts."""
    lasts = torch.tensor([id for each in rows for id in each.last_labels().tolist()], device="cpu")
    return int(end) if len(lasts) > 2 and (lasts == (end := lasts.mode().values)).float().mean() > 0.6 else None


def trailing_runs(rows: Tensor) -> Tensor:
    """Where a row's last id has begun to repeat to its end, if it stands there at least twice."""
    is_last = (rows == rows[:, -1:]).flip(1).cumprod(dim=1).flip(1).bool()
    return is_last & (is_last.sum(dim=1, keepdim=True) > 1)


def as_ids(x: Tensor) -> Tensor | None:
    """Whole numbers, or the places of the ones in one-hot rows."""
    if not x.is_floating_point():
        return None if x.dtype == torch.bool else x
    is_one_hot = x.dim() > 1 and x.size(-1) > 2 and ((x == 0) | (x == 1)).all() and (x.sum(dim=-1) == 1).all()
    return x.argmax(dim=-1) if is_one_hot else None


def _picks_rows_of_a_weight(table: Tensor, index: object) -> bool:
    return table.is_leaf and table.requires_grad and isinstance(index, Tensor)


def _lookups(operations: list[Operation], invocations: list[Invocation]) -> Iterator[tuple[int, object, Tensor]]:
    """When ids were read, by what, and the ids."""
    for operation in operations:
        if operation.name in ("embedding", "one_hot") and operation.args:
            yield operation.index, id(operation.args[1]) if operation.name == "embedding" else None, operation.args[0]
        elif operation.name == "getitem" and _picks_rows_of_a_weight(*operation.args):
            yield operation.index, id(operation.args[0]), operation.args[1]
    for invocation in invocations:
        for x in invocation.inputs:
            if x.is_floating_point() and not x.requires_grad and (ids := as_ids(x)) is not None:
                yield invocation.start, invocation.module, ids


def alignments(scoring: Scoring, operations: list[Operation], invocations: list[Invocation]) -> Iterator[Alignment]:
    """Every way in which the heads' positions could be those of some ids: by any table, along either axis."""
    by_reader = defaultdict(list)
    for index, reader, ids in _lookups(operations, invocations):
        by_reader[reader].append((index, ids))
    latest_first = sorted(by_reader.values(), key=lambda lookups: -lookups[-1][0])  # a source may equal its target
    for lookups in latest_first if scoring.labels else ():
        read = []
        for head, labels in zip(scoring.heads, scoring.labels, strict=True):
            read += [ids for index, ids in lookups if index <= head.index and ids.numel() == labels.numel()][-1:]
        if len(read) != len(scoring.heads):
            continue
        if len(read) == 1 or read[0].squeeze().dim() == 2:  # of several whole passes, as in DPO, the first will do
            yield from of_one_head(read[0], scoring.labels[0], scoring.ignored[0])
        elif len({ids.numel() for ids in read}) == 1:
            ids, labels, ignored = (_side_by_side(steps) for steps in (read, scoring.labels, scoring.ignored))
            yield Alignment(ids, labels, ignored, read)


def _side_by_side(steps: list[Tensor]) -> Tensor:
    return torch.stack([step.cpu().flatten() for step in steps], dim=1)


def of_one_head(read: Tensor, labels: Tensor, ignored: Tensor) -> Iterator[Alignment]:
    ids = torch.atleast_2d(read.cpu() if read.dim() < 3 else read.cpu().squeeze())
    for is_turned in (False, True) if ids.dim() == 2 else ():
        shape = ids.shape[::-1] if is_turned else ids.shape
        if labels.dim() != 2 or labels.shape == shape or 1 in labels.shape:
            grids = [ids, *(x.view(shape).T if is_turned else x.view(shape) for x in (labels, ignored))]
            yield Alignment(grids[0], grids[1], grids[2], [read])
            yield Alignment(grids[0].T, grids[1].T, grids[2].T, [read])
