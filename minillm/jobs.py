"""From data and a recipe to a new model and the examples that it learns from and is judged on."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from .data import IGNORE, Examples, Pair, Pairs, Rows, Windows, random_tokens
from .limits import InputError
from .lm import DecoderLM, LMConfig
from .recipes import Recipe
from .seq2seq import Seq2Seq, Seq2SeqConfig
from .tokenizer import Tokenizer


@dataclass(frozen=True)
class Job:
    model: DecoderLM | Seq2Seq
    tokenizer: Tokenizer | None
    data: Examples
    held_out: Examples  # scored after each round
    validation: Examples  # scored at the end; it never steers the run


def noise_job(recipe: Recipe, seed: int) -> Job:
    """The decoder tutorial's corpus: 1,000 rows of random tokens, and as many fresh ones."""
    config = LMConfig(**recipe.model)
    rows = random_tokens(2000, min(recipe.window or config.context, config.context), config.vocab_size, seed)
    data, fresh = (Rows(half, 0 if recipe.filler else IGNORE) for half in rows.chunk(2))
    torch.manual_seed(seed)
    return Job(DecoderLM(config), None, data, fresh, fresh)


def text_job(text: str, validation_text: str | None, recipe: Recipe, seed: int) -> Job:
    tokenizer = Tokenizer.from_text(text, specials=False)
    config = LMConfig(vocab_size=max(1, len(tokenizer)), **recipe.model)
    length = min(recipe.window or config.context, config.context)
    if len(text) < (needed := 4 * length):
        raise InputError(f"too little text: {len(text)} characters, and windows of {length} need at least {needed}")
    data = Windows(tokenizer.encode_long(text), length)
    validation = None if validation_text is None else Windows(tokenizer.encode_long(validation_text), length)
    torch.manual_seed(seed)
    return Job(DecoderLM(config), tokenizer, *_divide(data, validation, recipe, seed, enough=256))


def pairs_job(pairs: Sequence[Pair], validation_pairs: Sequence[Pair] | None, recipe: Recipe, seed: int) -> Job:
    in_questions: set[str] = set()
    in_answers: set[str] = set()
    source_length = target_length = 0
    for question, answer in pairs:
        in_questions.update(question)
        in_answers.update(answer)
        source_length, target_length = max(source_length, len(question)), max(target_length, len(answer))
    tokenizer = Tokenizer.from_text(in_questions | in_answers | {"="})  # so sums get the peek tutorial's 16 tokens
    layout = {"source_length": source_length, "target_length": target_length, "equals_in_source": "=" in in_questions}
    config = Seq2SeqConfig(len(tokenizer), **layout | recipe.model)
    filler = config.pad_id if recipe.filler else IGNORE
    data = Pairs(pairs, tokenizer, config, filler)
    validation = None if validation_pairs is None else Pairs(validation_pairs, tokenizer, config, filler)
    torch.manual_seed(seed)
    return Job(Seq2Seq(config), tokenizer, *_divide(data, validation, recipe, seed, enough=1000))


def _divide(
    data: Windows | Pairs, validation: Examples | None, recipe: Recipe, seed: int, enough: int
) -> tuple[Examples, Examples, Examples]:
    """Training, held-out and validation examples. A share is cut off only until it has `enough` to judge by."""
    if validation is None:
        data, validation = data.split(min(0.1, 5 * enough / len(data)), seed)
    if recipe.epochs:  # nothing is decided on the way, so the validation data can be watched
        return data, validation, validation
    return *data.split(min(0.05, enough / len(data)), seed), validation
