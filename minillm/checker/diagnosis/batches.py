"""Reads what a script's real batches teach."""

import torch

from ...probe.script.alignment import Alignment, trailing_runs
from ...probe.script.program import Program
from ...probe.script.run import Batch, Run
from ...probe.script.scoring import UNSCORED
from ..law import Broken, NotChecked
from ..subject import Seen
from .labels import CAUSES


def scored(run: Run) -> list[Batch]:
    if not (found := [batch for batch in run.batches if batch.scoring.losses]):
        raise NotChecked("no call of cross_entropy or nll_loss was seen")
    return found


def mislabelled(batch: Batch, alignment: Alignment) -> Broken:
    shift = next(shift for shift in CAUSES if alignment.share(shift) > 0.9)
    row = int((alignment.labels != UNSCORED).sum(dim=1).argmax())
    start = int((alignment.labels[row] != UNSCORED).int().argmax())
    ids, labels = (rows[row, start : start + 6].tolist() for rows in (alignment.ids, alignment.labels))
    place = {0: "its own input", 2: "the token after the next", -1: "the token before"}[shift]
    counterexample = f"the inputs {ids} have the labels {labels}"
    location = batch.scoring.losses[0].location
    return Broken(f"each position's label is {place}", location, counterexample=counterexample, cause=CAUSES[shift])


def are_scrambled(batch: Batch) -> bool:
    """Whether the labels would be the next tokens, had they been flattened in the other order."""
    for each in batch.alignments:
        B, T = each.labels.shape
        for labels in (each.labels.reshape(T, B).T, each.labels.T.reshape(B, T)):
            if min(B, T) > 1 and Alignment(each.ids, labels, each.ignored, each.read).share(1) > 0.9:
                return True
    return False


def likeliest(batch: Batch) -> Alignment | None:
    """When the labels do not show along which axis the texts run, padding may."""
    return max(batch.alignments, key=lambda each: float(trailing_runs(each.labels).float().mean()), default=None)


def scored_padding(alignments: list[Alignment]) -> int | None:
    """An id that ends rows in runs, and stands nowhere before another."""
    grids = [each.labels[:, (each.labels != UNSCORED).any(dim=0)] for each in alignments]  # a shift leaves a column out
    rows = [(row, run) for grid in grids for row, run in zip(grid, trailing_runs(grid), strict=True)]
    ends = torch.tensor([int(row[-1]) for row, run in rows if run.any() and row[-1] != UNSCORED])
    if len(ends) < 2:
        return None
    pad = int(ends.mode().values)
    is_inside = any(((row[:-1] == pad) & (row[1:] != pad) & (row[1:] != UNSCORED)).any() for row, _ in rows)
    return None if is_inside or (ends == pad).sum() < 2 else pad


def ignored_token(alignments: list[Alignment]) -> int | None:
    """One that is left out again and again between labels that count."""
    found = []
    for each in alignments:
        counts = each.labels != UNSCORED
        found += each.ignored[:, 1:-1][counts[:, :-2] & counts[:, 2:] & (each.ignored[:, 1:-1] >= 0)].tolist()
    return found[0] if len(found) > 2 and len(set(found)) == 1 else None


def seen_in(run: Run) -> Seen:
    rows = [batch.alignment.ids for batch in run.batches if batch.alignment]
    programs = [Program(batch) for batch in run.batches if batch.scoring.heads]
    sources = [program.by_rows(program.source).cpu() for program in programs if program.source is not None]
    ends = [id for source in sources for id in source[trailing_runs(source)[:, -1], -1].tolist()]
    # If all sources are padded to one length, the padding is simply part of the question.
    pad = max(ends, key=ends.count) if len(ends) > 1 and len({source.size(1) for source in sources}) > 1 else None
    return Seen(frozenset(id for ids in rows for id in ids[:, 0].tolist()), pad, len(rows[0])) if rows else Seen()
