"""Reads what a script's real batches teach."""

from itertools import pairwise

import torch

from ...probe import guesses
from ...probe.script.alignment import Alignment, trailing_runs, usual_ending
from ...probe.script.program import Program
from ...probe.script.run import Batch, Run
from ...probe.script.scoring import UNSCORED
from ..law import Broken, NotChecked
from .labels import CAUSES


def scored(run: Run) -> list[Batch]:
    if not (found := [batch for batch in run.batches if batch.scoring.losses or batch.scoring.labels]):
        raise NotChecked("no cross-entropy was seen")
    return found


def lacks_a_start(batch: Batch, alignments: list[Alignment]) -> bool:
    """Whether a decoder's answers end alike, as real ones do, but do not start alike."""
    firsts = torch.cat([each.ids[:, 0] for each in alignments])
    lasts = torch.cat([each.last_labels() for each in alignments])
    return len(firsts.unique()) > 2 and len(lasts.unique()) <= 2 < len(lasts) / 4 and Program(batch).source is not None


def lost_ending(alignments: list[Alignment]) -> int | None:
    """The token that ends most texts, if batches are padded to their longest and that one lacks it."""
    end, is_padded_to_fit = usual_ending(alignments), len({each.labels.size(1) for each in alignments}) > 1
    if end is None or not is_padded_to_fit or len(alignments) < 3 or sum(len(each.ids) for each in alignments) <= 12:
        return None
    return None if any((each.labels == end).any(dim=1).all() for each in alignments) else end


def wrap_round(alignments: list[Alignment]) -> bool:
    """Whether each row's last label is its own first token or, if the batch was rolled as a whole, the next row's."""
    lasts = torch.cat([each.labels[:, -1] for each in alignments])
    texts = {tuple(each.ids[0].tolist()) for each in alignments}
    moves = (0, -1) if len(texts) > 2 else (0,)  # rows cut from one text differ from that in only one label a batch
    is_so = any(lasts.equal(torch.cat([each.ids[:, 0].roll(move) for each in alignments])) for move in moves)
    return is_so and len(lasts) > 4 and len(lasts.unique()) > 2


def repeat_the_last_input(seen: list[Batch]) -> bool:
    """Of a model that gives one prediction for a whole window."""
    same = []
    for batch in (batch for batch in seen if batch.lookups and len(batch.scoring.labels) == 1):
        ids, labels = batch.lookups[0].args[0].cpu(), batch.scoring.labels[0].flatten()
        if ids.dim() == 2 and len(ids) == len(labels) and len(labels.unique()) > 2:
            same += (ids[:, -1] == labels).tolist()
    return len(same) > 8 and all(same)


def mislabelled(batch: Batch, alignment: Alignment) -> Broken:
    shift = next(shift for shift in CAUSES if alignment.fits(shift))
    row = int((alignment.labels != UNSCORED).sum(dim=1).argmax())
    start = int((alignment.labels[row] != UNSCORED).int().argmax())
    ids, labels = (rows[row, start : start + 6].tolist() for rows in (alignment.ids, alignment.labels))
    place = {0: "its own input", 2: "the token after the next", -1: "the token before"}[shift]
    counterexample = f"the inputs {ids} have the labels {labels}"
    location = batch.scoring.loss.location
    return Broken(f"each position's label is {place}", location, counterexample=counterexample, cause=CAUSES[shift])


def are_scrambled(batch: Batch) -> bool:
    """Whether the labels would be the next tokens, had they been flattened in the other order."""
    for each in batch.alignments:
        B, T = each.labels.shape
        for labels in (each.labels.reshape(T, B).T, each.labels.T.reshape(B, T)):
            if min(B, T) > 1 and Alignment(each.ids, labels, each.ignored, each.read).fits(1):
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


def _attention_mask(batch: Batch) -> torch.Tensor | None:
    masks = (call.arguments.get("attention_mask") for call in batch.invocations)
    mask, rows = next((x.cpu() for x in masks if isinstance(x, torch.Tensor)), None), batch.alignment
    return mask if rows and mask is not None and mask.shape == rows.ids.shape else None


def untaught_ending(seen: list[Batch]) -> int | None:
    """The padding's id, if it also ends the texts, where the attention mask shows it and the loss does not."""
    for batch in seen:
        if (mask := _attention_mask(batch)) is None or not (rows := batch.alignment):
            continue
        pads, last = rows.ids[mask == 0].unique(), (mask * torch.arange(mask.size(1))).argmax(dim=1, keepdim=True)
        if len(pads) == 1 and (rows.ids.gather(1, last) == pads).float().mean() > 0.5 and pads not in rows.labels:
            return int(pads)
    return None


def skipped_ending(alignments: list[Alignment], ends: set[int]) -> int | None:
    """An end token that is no label, although it stands between packed texts, or ends even a batch's longest text."""
    found = set[int]()
    for each in alignments:
        counts = each.labels != UNSCORED
        found.update(each.ids[:, 2:][counts[:, :-2] & counts[:, 2:] & ~counts[:, 1:-1]].tolist())
    if len(alignments) > 2:
        found.update(end for end in ends if all(_ends_every_row(each.ids, end) for each in alignments))
    return next((id for id in found & ends if not any(id in each.labels for each in alignments)), None)


def _ends_every_row(ids: torch.Tensor, end: int) -> bool:
    is_end = ids[:, 1:] == end
    return bool(is_end.any(dim=1).all() and (is_end[:, -1] & (is_end.sum(dim=1) == 1)).any())


def has_an_inverted_mask(batch: Batch) -> bool:
    """Whether its attention mask is 0 wherever a label counts. A mask of booleans may be meant either way."""
    mask, rows = _attention_mask(batch), batch.alignment
    if not rows or mask is None or mask.dtype == torch.bool or mask.unique().tolist() != [0, 1]:
        return False
    return not mask[rows.labels != UNSCORED].any()


def _unread_masks(batch: Batch) -> dict[str, torch.Tensor]:
    """Variables and arguments that mark a source's padding, and are at most moved to a device."""
    read = {id(x) for op in batch.operations if op.name not in ("to", "cuda", "cpu") for x in op.inputs}
    named = (
        item for scope in [batch.tensors, *(call.arguments for call in batch.invocations)] for item in scope.items()
    )
    masks = {name: x for name, x in named if guesses.SOURCE_MASK.fullmatch(name) and isinstance(x, torch.Tensor)}
    padding = {name: x for name, x in masks.items() if x.shape[-2:-1] != x.shape[-1:] and len(x.unique()) == 2}
    return {name: mask for name, mask in padding.items() if id(mask) not in read}


def unread_source_mask(run: Run) -> str | None:
    """It must be new in each step: one that stays may be left over from a demonstration."""
    pairs = pairwise(map(_unread_masks, run.batches))
    return next((name for a, b in pairs for name in a if b.get(name, a[name]) is not a[name]), None)
