"""What reversing the question, peeking and attention are each worth."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..data import Pair, longer_sums, sums
from ..errors import InputError
from ..metrics import Score
from ..recipes import RECIPES
from ..training import evaluate, train
from .pairs import SUMS, answer, pairs_job

VARIANTS = {
    "plain": {"reverse_source": False, "peek": False},
    "reversed": {"reverse_source": True, "peek": False},
    "peek": {"reverse_source": True, "peek": True},
}
FAST_STEPS = 500  # the fast recipe would give a slower learner more steps, and the budget must be equal
TARGET = 0.9  # held-out exact match
STEPS, BATCH = 1000, 128  # the one budget at which lengths are compared
LONGER, MOST_DIGITS = 1000, 100  # sums with an operand that is longer than any in training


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


@dataclass(frozen=True)
class Shares:
    """Of exact answers."""

    unseen: float
    longer: float  # one operand has a digit more than any in training


def by_length(
    digits: int,
    recipe_name: str = "fast",
    seed: int = 0,
    steps: int = STEPS,
    device: str | torch.device = "cpu",
    trainer: Callable[..., list[dict[str, Any]]] = train,
) -> Iterator[tuple[str, Shares]]:
    """Trains each GRU and the transformer on the same batches of sums."""
    require_digits(digits)
    pairs, longer = sums(min(SUMS, 100**digits // 4), digits, seed), longer_sums(LONGER, digits, seed)
    gru, transformer = RECIPES[recipe_name]["seq2seq"], RECIPES[recipe_name]["transformer"]
    recipes = {variant: replace(gru, model=gru.model | changes) for variant, changes in VARIANTS.items()}
    for variant, base in (recipes | {"transformer": transformer}).items():
        recipe = replace(base, steps=steps, batch=BATCH, round=250)
        job = pairs_job(pairs, None, recipe, seed)
        trainer(job.model.to(device), job.data, job.held_out, recipe, seed)
        asked = [pair for pair in longer if len(pair[0]) <= job.model.config.source_length]
        written = answer(job.model, job.tokenizer, [question for question, _ in asked])
        right = sum(ours == total for ours, (_, total) in zip(written, asked, strict=True))
        yield variant, Shares(evaluate(job.model, job.validation).exact_match, right / len(longer))


def require_digits(digits: int) -> None:
    if not 2 <= digits <= MOST_DIGITS:
        raise InputError(f"--digits must be from 2 to {MOST_DIGITS}, not {digits}")
