"""A new model, and the examples that it learns from and is judged on."""

from dataclasses import dataclass
from typing import Any

from ..data import Examples, Pairs, Windows
from ..data.examples import PASSAGE
from ..recipes import Recipe

VALIDATION_SHARE, STEERING_SHARE = 0.1, 0.05
Parts = tuple[Examples, Examples, Examples]


@dataclass(frozen=True)
class Job:
    model: Any  # a DecoderLM or a Seq2Seq
    tokenizer: Any  # None for random tokens
    data: Examples
    held_out: Examples  # scored after each round
    validation: Examples  # scored at the end; it never steers the run
    size: int  # how many training examples there were before any repeats were cut
    repeats: bool = False  # the text repeats itself so much that what is held out is also trained on


def divide(
    data: Windows | Pairs, validation: Examples | None, recipe: Recipe, seed: int, enough: int, fewer: int = 1
) -> Parts:
    """Training, held-out and validation examples. A share is cut off only until it has `enough` to judge by.

    `fewer` holds out so many times less of a text, in passages so many times shorter.
    """
    shorter = {"passage": PASSAGE // fewer} if fewer > 1 else {}
    if validation is None:
        data, validation = data.split(min(VALIDATION_SHARE, 5 * enough / len(data)) / fewer, seed, **shorter)
    if recipe.epochs:  # nothing is decided on the way, so the validation data can be watched
        return data, validation, validation
    data, held_out = data.split(min(STEERING_SHARE, enough / len(data)) / fewer, seed, **shorter)
    return data, held_out, validation
