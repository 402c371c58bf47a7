"""Looks for a script's training rows in the text that it encoded."""

from array import array
from collections.abc import Iterator
from contextlib import suppress
from itertools import product

import torch
from torch import Tensor

from ...probe.script.run import Run
from .splits import MOST_ROWS, MOST_TOKENS, spelled

SHORTEST_ROW = 10


def _streams(run: Run, classes: int) -> Iterator[tuple[str, Tensor]]:
    """Variables that hold many ids."""
    for path, ids in run.variables.items():
        if type(ids) is list and ids and type(ids[0]) is int and len(ids) <= MOST_TOKENS:
            with suppress(TypeError, OverflowError):  # other things follow
                ids = torch.frombuffer(array("q", ids), dtype=torch.int64)  # far quicker than torch.tensor
        is_whole = isinstance(ids, Tensor) and ids.dtype in (torch.int32, torch.int64) and ids.dim() in (1, 2)
        if is_whole and 1000 < ids.numel() <= MOST_TOKENS and ids.min() >= 0 and ids.max() < classes:
            yield path, ids.cpu()


def _share_in(ids: Tensor, rows: list[str]) -> float:
    text = spelled(ids)
    return sum(row in text for row in rows) / len(rows)


def _is_a_rearrangement(part: Tensor, whole: Tensor, classes: int) -> bool:
    """Of most of it. Its beginning, as it stands, is none."""
    if 2 * part.numel() < len(whole) or part.equal(whole[: len(part)]):
        return False
    return bool((part.flatten().bincount(minlength=classes) <= whole.bincount(minlength=classes)).all())


def scrambled(run: Run) -> tuple[str, str] | None:
    """The whole text, and a rearrangement of it, if the rows are passages only of that."""
    rows = [spelled(row) for each in run.alignments for row in each.ids[:MOST_ROWS] if len(row) >= SHORTEST_ROW]
    if len(rows) < 3:
        return None
    streams = dict(_streams(run, classes := run.batches[-1].scoring.classes))
    longest = max((ids.numel() for ids in streams.values()), default=0)
    wholes = ((name, ids) for name, ids in streams.items() if ids.shape == (longest,))
    for (name, whole), (other, part) in product(wholes, streams.items()):
        is_suspect = _is_a_rearrangement(part, whole, classes) and _share_in(whole, rows) < 0.25
        if is_suspect and max(_share_in(ids, rows) for ids in (part, part.t())) == 1:
            return name, other
    return None
