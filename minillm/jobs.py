"""From data and a recipe to a new model and the examples that it learns from and is judged on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .data import IGNORE, Examples, Pair, Pairs, Rows, Windows, random_tokens
from .limits import InputError
from .lm import DecoderLM, LMConfig
from .recipes import Recipe
from .seq2seq import Seq2Seq, Seq2SeqConfig
from .tokenizer import Tokenizer


@dataclass(frozen=True)
class Job:
    model: Any  # a DecoderLM or a Seq2Seq
    tokenizer: Any  # None for random tokens
    data: Examples
    held_out: Examples  # scored after each round
    validation: Examples  # scored at the end; it never steers the run


def noise_job(recipe: Recipe, seed: int) -> Job:
    """The decoder tutorial's corpus: 1,000 rows of random tokens, and as many fresh ones."""
    config = LMConfig(**recipe.model)
    rows = random_tokens(2000, _window(config, recipe), config.vocab_size, seed)
    data, fresh = (Rows(half, 0 if recipe.filler else IGNORE) for half in rows.chunk(2))
    torch.manual_seed(seed)
    return Job(DecoderLM(config), None, data, fresh, fresh)


def text_job(text: str, validation_text: str | None, tokenizer: Tokenizer, recipe: Recipe, seed: int) -> Job:
    config = LMConfig(vocab_size=max(1, len(tokenizer)), **recipe.model)
    if len(text) < (needed := 4 * max(2, _window(config, recipe))):
        raise InputError(f"too little text: {len(text)} characters, and training needs at least {needed}")
    validation = text_examples(validation_text, tokenizer, config, recipe) if validation_text else None
    parts = _divide(text_examples(text, tokenizer, config, recipe), validation, recipe, seed, enough=256)
    torch.manual_seed(seed)
    return Job(DecoderLM(config), tokenizer, *parts)


def pairs_job(pairs: Sequence[Pair], validation_pairs: Sequence[Pair] | None, recipe: Recipe, seed: int) -> Job:
    in_questions: set[str] = set()
    in_answers: set[str] = set()
    source_length = target_length = 0
    for question, answer in pairs:
        in_questions.update(question)
        in_answers.update(answer)
        source_length, target_length = max(source_length, len(question)), max(target_length, len(answer))
    tokenizer = Tokenizer.from_text(in_questions | in_answers | {"="})  # so sums get the peek tutorial's 16 tokens
    config = Seq2SeqConfig(
        len(tokenizer),
        source_length=source_length,
        target_length=target_length,
        equals_in_source="=" in in_questions,
        **recipe.model,
    )
    validation = pair_examples(validation_pairs, tokenizer, config, recipe) if validation_pairs else None
    parts = _divide(pair_examples(pairs, tokenizer, config, recipe), validation, recipe, seed, enough=1000)
    torch.manual_seed(seed)
    return Job(Seq2Seq(config), tokenizer, *parts)


def text_examples(text: str, tokenizer: Tokenizer, config: LMConfig, recipe: Recipe) -> Windows:
    return Windows(tokenizer.encode_long(text), _window(config, recipe))


def pair_examples(pairs: Sequence[Pair], tokenizer: Tokenizer, config: Seq2SeqConfig, recipe: Recipe) -> Pairs:
    return Pairs(pairs, tokenizer, config, config.pad_id if recipe.filler else IGNORE)


def _window(config: LMConfig, recipe: Recipe) -> int:
    return min(recipe.window or config.context, config.context)


def _divide(
    data: Windows | Pairs, validation: Examples | None, recipe: Recipe, seed: int, enough: int
) -> tuple[Examples, Examples, Examples]:
    """Training, held-out and validation examples. A share is cut off only until it has `enough` to judge by."""
    if validation is None:
        data, validation = data.split(min(0.1, 5 * enough / len(data)), seed)
    if recipe.epochs:  # nothing is decided on the way, so the validation data can be watched
        return data, validation, validation
    data, held_out = data.split(min(0.05, enough / len(data)), seed)
    return data, held_out, validation
