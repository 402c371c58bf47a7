"""What a script's batches show of how its model is meant to be used."""

from dataclasses import replace

from ...probe.script.alignment import trailing_runs
from ...probe.script.program import Program
from ...probe.script.run import Run
from ..subject import Seen


def _has_one_label_a_row(program: Program) -> bool:
    labels = program.batch.scoring.labels
    return len(labels) == len(program.slots) == 1 and labels[0].numel() in program.by_rows(program.slots[0]).shape


def seen_in(run: Run) -> Seen:
    rows = [alignment.ids for alignment in run.alignments]
    programs = [Program(batch) for batch in run.batches if batch.scoring.heads]
    sources = [program.by_rows(program.source).cpu() for program in programs if program.source is not None]
    ends = [id for source in sources for id in source[trailing_runs(source)[:, -1], -1].tolist()]
    # If all sources are padded to one length, the padding is simply part of the question.
    pad = max(ends, key=ends.count) if len(ends) > 1 and len({source.size(1) for source in sources}) > 1 else None
    steps = {operation.name for batch in run.batches for operation in batch.scoring.between}
    calls = (call for batch in run.batches for call in batch.invocations if not call.parent)
    has_a_chance = any(type(value) is float and 0 < value < 1 for call in calls for value in call.arguments.values())
    seen = Seen(takes_the_log={"log", "softmax"} <= steps, passes_a_chance=has_a_chance)
    if not rows:
        return replace(seen, scores_only_the_end=bool(programs) and all(map(_has_one_label_a_row, programs)))
    length = rows[0].size(1) if len(rows) > 2 and len({ids.size(1) for ids in rows}) == 1 else None
    is_cut_from_a_text = not any(trailing_runs(ids)[:, -3:].all(dim=1).any() for ids in rows) and len(rows[0]) > 1
    openings = frozenset(id for ids in rows for id in ids[:, 0].tolist())
    length = length if is_cut_from_a_text else None
    return replace(seen, openings=openings, source_padding=pad, rows=len(rows[0]), length=length)
