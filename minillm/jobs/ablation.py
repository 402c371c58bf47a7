"""What reversing the question and peeking are each worth."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..data import Pair
from ..metrics import Score
from ..recipes import RECIPES
from ..training import evaluate, train
from .pairs import pairs_job

VARIANTS = {
    "plain": {"reverse_source": False, "peek": False},
    "reversed": {"reverse_source": True, "peek": False},
    "peek": {"reverse_source": True, "peek": True},
}
FAST_STEPS = 500  # the fast recipe would give a slower learner more steps, and the budget must be equal
TARGET = 0.9  # held-out exact match


@dataclass(frozen=True)
class Outcome:
    score: Score  # on the validation pairs, at the end
    steps_to_target: int | None  # where all variants end near 100%, this still tells them apart


def ablation(
    recipe_name: str,
    train_pairs: Sequence[Pair],
    val_pairs: Sequence[Pair] | None,
    seed: int = 0,
    steps: int | None = None,
    device: str | torch.device = "cpu",
    trainer: Callable[..., list[dict[str, Any]]] = train,
) -> Iterator[tuple[str, Outcome]]:
    """Trains each variant on the same data for the same number of steps."""
    base = RECIPES[recipe_name]["seq2seq"]
    steps = steps or (0 if base.epochs else FAST_STEPS)
    for variant, changes in VARIANTS.items():
        recipe = replace(base, model=base.model | changes, steps=steps, round=10)
        job = pairs_job(train_pairs, val_pairs, recipe, seed)
        history = trainer(job.model.to(device), job.data, job.held_out, recipe, seed)
        reached = (row["step"] for row in history if Score(**row["held_out"]).exact_match >= TARGET)
        yield variant, Outcome(evaluate(job.model, job.validation), next(reached, None))
