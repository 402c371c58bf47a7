"""Says so when a finished run has learnt nothing, or has only memorised."""

import math
from collections import Counter
from typing import Any

import torch

from ..data import Examples
from ..metrics import IGNORE, Score
from ..training.schedule import NEARLY_SOLVED, knows_by_heart
from .job import Job

SAMPLE = 30_000  # labels, roughly
NO_BETTER, LITTLE_BETTER = 0.97, 0.8  # as shares of a blind guess's loss


def appraise(job: Job, history: list[dict[str, Any]], score: Score) -> str | None:
    """`score` is the job's validation. None if there is nothing to say against it."""
    if job.repeats:
        return "The text repeats itself so much that nothing could be held out of it, so this score measures memory."
    trained, scored = _label_rows(job.data), _label_rows(job.validation)
    blind = min(_blind_loss(trained, scored, by_place) for by_place in (False, True))
    commonest = max(Counter(scored).values()) / len(scored)
    memorised = knows_by_heart(history[-1]["loss"], Score(**history[-1]["held_out"]))
    if score.loss > NO_BETTER * blind and score.exact_match < min(NEARLY_SOLVED, commonest + 0.05):
        verdict = "only memorised its training data" if memorised else "learnt nothing"
        return f"The model has {verdict}: its loss on new data is {score.loss:.2f}, and a blind guess gets {blind:.2f}."
    if memorised and (
        score.exact_match < NEARLY_SOLVED if job.data.has_answers else score.loss > LITTLE_BETTER * blind
    ):
        return "The model has mostly memorised its training data, and does far worse on new data. It needs more data."
    return None


def _label_rows(examples: Examples) -> list[tuple[int, ...]]:
    width = examples.batch(torch.tensor([0]))[-1].size(1)
    rows = torch.linspace(0, len(examples) - 1, min(len(examples), SAMPLE // width + 1), dtype=torch.float64).long()
    labels = (row for part in examples.parts(rows) for row in part[-1].tolist())
    return [tuple(label for label in row if label != IGNORE) for row in labels]


def _blind_loss(trained: list[tuple[int, ...]], scored: list[tuple[int, ...]], by_place: bool) -> float:
    """The loss of guessing from how common each label was, overall or at its place, without seeing the input."""

    def counts(rows: list[tuple[int, ...]]) -> Counter[tuple[int, int]]:
        return Counter((place if by_place else 0, label) for row in rows for place, label in enumerate(row))

    seen, asked, totals = counts(trained), counts(scored), Counter[int]()
    for (place, _), count in seen.items():
        totals[place] += count
    kinds = len({label for _, label in seen | asked})
    losses = (-n * math.log((seen[key] + 1) / (totals[key[0]] + kinds)) for key, n in asked.items())
    return sum(losses) / asked.total()
