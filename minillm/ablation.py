"""What reversing the question and peeking are each worth."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch

from .data import Pair
from .jobs import pairs_job
from .metrics import Score
from .recipes import RECIPES
from .training import evaluate, train

VARIANTS = {
    "plain": {"reverse_source": False, "peek": False},
    "reversed": {"reverse_source": True, "peek": False},
    "peek": {"reverse_source": True, "peek": True},
}
FAST_STEPS = 500  # the fast recipe would give a slower learner more steps, and the budget must be equal


def ablation(
    recipe_name: str,
    train_pairs: Sequence[Pair],
    val_pairs: Sequence[Pair] | None,
    seed: int = 0,
    steps: int | None = None,
    device: str | torch.device = "cpu",
    trainer: Callable[..., object] = train,
) -> Iterator[tuple[str, Score]]:
    """Trains each variant on the same data for the same number of steps, and scores it on the validation pairs."""
    base = RECIPES[recipe_name]["seq2seq"]
    for variant, changes in VARIANTS.items():
        recipe = replace(base, model=base.model | changes, steps=steps or (0 if base.epochs else FAST_STEPS))
        job = pairs_job(train_pairs, val_pairs, recipe, seed)
        trainer(job.model.to(device), job.data, job.held_out, recipe, seed)
        yield variant, evaluate(job.model, job.validation)
