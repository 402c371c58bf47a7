"""Runs in which a language model learns a text."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..data import Examples, Rows, Tokenizer, Windows, default_text, next_token_labels, random_tokens
from ..data.files import read_scorable, read_text
from ..data.repeats import kept_apart
from ..errors import InputError, blaming
from ..fast.generation import generate
from ..metrics import IGNORE, Score
from ..model.backends import attention_backend
from ..model.config import LMConfig
from ..model.lm import DecoderLM
from ..recipes import Recipe
from .job import Job, Parts, divide
from .kind import Files, Kind, Reading, Source, digest_of

ENOUGH = 256  # windows to steer by
SAMPLES, SAMPLE_LENGTH = 50, 200  # pieces of a validation text that are looked for in the training text
SAMPLING: dict[str, Any] = {"max_new_tokens": 200, "temperature": 0.8}
SHORT_JOB = 700  # tokens; below it, loading the compiled code takes longer than it saves
TUTORIAL_BATCH, TUTORIAL_LENGTH = 9, 22


class TextKind(Kind):
    name, command, model_class, config_class = "lm", "lm", DecoderLM, LMConfig
    sizes = ("width", "hidden", "layers", "heads", "context")
    accuracies = ("token_accuracy",)
    unscored_note = "Not scored: {:,} characters that are not in the vocabulary."

    def source(self, files: Files, recipe: Recipe, seed: int, saved: tuple[Any, Any] | None = None) -> Source:
        _require_plain(files.reading)
        if recipe.filler and not files.train:
            if files.validation:
                raise InputError("--val needs a training file, as the tutorial's random tokens are not text")
            return Source(noise_job(recipe, seed))
        text = read_text(files.train) if files.train else default_text()
        with blaming(files.train):
            tokenizer = Tokenizer.from_text(text, specials=False)
        validation, unscored = read_scorable(files.validation, tokenizer) if files.validation and text else ("", 0)
        with blaming(files.train):
            job = text_job(text, validation, tokenizer, recipe, seed)
        starts = range(0, max(1, len(validation) - SAMPLE_LENGTH), max(SAMPLE_LENGTH, len(validation) // SAMPLES))
        shared = sum(validation[start : start + SAMPLE_LENGTH] in text for start in starts) if validation else 0
        note = f"overlap: {shared} of {len(starts)} sampled validation passages are also in the training data"
        return Source(job, digest_of(text, job), shared, unscored, (note,) if shared else ())

    def scorable(
        self, path: Path, given: Reading, remembered: Reading, tokenizer: Tokenizer, config: Any, recipe: Recipe
    ) -> tuple[Examples, int]:
        _require_plain(given)
        text, unscored = read_scorable(path, tokenizer)
        return text_examples(text, tokenizer, config, recipe), unscored

    def headline(self, score: Score) -> str:
        return f"loss {score.loss:.4f} over {score.tokens:,} tokens"

    def measures(self, score: Score) -> dict[str, float]:
        return {name: getattr(score, name) for name in ("loss", "token_accuracy", "correct_tokens", "tokens")}

    def responses(self, model: Any, tokenizer: Any, prompts: dict[str, str], sampling: dict[str, Any]) -> Iterator[str]:
        rows, sampling = [], SAMPLING | sampling
        for place, prompt in prompts.items():
            with blaming(place):
                rows.append(_ids_of(prompt, tokenizer, model.config))
        with attention_backend("torch" if len(rows) * sampling["max_new_tokens"] < SHORT_JOB else "auto"):
            for row in rows:
                ids = generate(model, torch.tensor([row]), **sampling)[0].tolist()
                yield tokenizer.decode(ids, keep_specials=True) if tokenizer else " ".join(map(str, ids))

    def example_call(self, model: Any, tokenizer: Any, prompt: str | None) -> tuple[list[Tensor], Tensor | None]:
        if prompt is None:
            ids = random_tokens(1, min(TUTORIAL_LENGTH, model.config.context), model.config.vocab_size, seed=0)
        else:
            ids = torch.tensor([_ids_of(prompt, tokenizer, model.config)])
        return [ids], next_token_labels(ids) if ids.size(1) > 1 else None

    def tutorial_call(self, model: Any) -> tuple[list[Tensor], Tensor | None]:
        ids = random_tokens(TUTORIAL_BATCH, TUTORIAL_LENGTH, model.config.vocab_size, seed=0)
        return [ids], next_token_labels(ids)


def _require_plain(reading: Reading) -> None:
    if reading != Reading():
        raise InputError("--separator and --columns are for a file of pairs, and a language model reads plain text")


def _ids_of(prompt: str, tokenizer: Tokenizer | None, config: LMConfig) -> list[int]:
    if tokenizer is not None:
        if not (text := tokenizer.as_typed(prompt)):
            raise InputError("the prompt is empty")
        return tokenizer.encode(text)
    words = prompt.replace(",", " ").split()  # the model was trained on the decoder tutorial's random tokens
    ids = [int(word) for word in words if word.isdecimal() and int(word) < config.vocab_size]
    if not ids or len(ids) < len(words):
        raise InputError(f"this model has no vocabulary, so it takes ids below {config.vocab_size}")
    return ids


def noise_job(recipe: Recipe, seed: int) -> Job:
    """The decoder tutorial's corpus: 1,000 rows of random tokens, and as many fresh ones."""
    config = LMConfig(**recipe.model)
    rows = random_tokens(2000, _window(config, recipe), config.vocab_size, seed)
    data, fresh = (Rows(half, 0 if recipe.filler else IGNORE) for half in rows.chunk(2))
    torch.manual_seed(seed)
    return Job(DecoderLM(config), None, data, fresh, fresh, len(data))


def text_job(text: str, validation_text: str | None, tokenizer: Tokenizer, recipe: Recipe, seed: int) -> Job:
    config = LMConfig(vocab_size=max(1, len(tokenizer)), **recipe.model)
    if len(text) < (needed := 4 * max(2, _window(config, recipe))):
        raise InputError(f"too little text: {len(text)} characters, and training needs at least {needed}")
    validation = text_examples(validation_text, tokenizer, config, recipe) if validation_text else None
    whole = text_examples(text, tokenizer, config, recipe)
    torch.manual_seed(seed)
    model, plain = DecoderLM(config), divide(whole, validation, recipe, seed, ENOUGH)
    for fewer in (1, 4, 16):  # in a text of many copies, each held-out passage costs training as many
        parts = plain if fewer == 1 else divide(whole, validation, recipe, seed, ENOUGH, fewer=fewer)
        if apart := _without_repeats(parts, validation):
            return Job(model, tokenizer, *apart, len(plain[0]))
    return Job(model, tokenizer, *plain, len(plain[0]), repeats=validation is None)


def _without_repeats(parts: Any, given: Windows | None) -> Parts | None:
    """A validation text that was given is scored whole, as `eval` would."""
    data, held_out, validation = parts
    ours = {id(part): part for part in (held_out, validation) if part is not given}
    if not ours:
        return parts
    if not (apart := kept_apart(data.ids, [part.ids for part in ours.values()])):
        return None
    cut = {key: replace(data, ids=ids) for key, ids in zip(ours, apart[1], strict=True)}
    return replace(data, ids=apart[0]), cut.get(id(held_out), held_out), cut.get(id(validation), validation)


def text_examples(text: str, tokenizer: Tokenizer, config: LMConfig, recipe: Recipe) -> Windows:
    return Windows(tokenizer.encode_long(text), _window(config, recipe))


def _window(config: LMConfig, recipe: Recipe) -> int:
    return min(recipe.window or config.context, config.context)
