"""From data and a recipe to a new model and the examples that it learns from and is judged on."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from .data import IGNORE, SPARE_SPACES, Examples, Pair, Pairs, Rows, Windows, random_tokens
from .limits import InputError
from .lm import DecoderLM, LMConfig
from .recipes import Recipe
from .repeats import kept_apart
from .seq2seq import Seq2Seq, Seq2SeqConfig
from .tokenizer import Tokenizer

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
    model, plain = DecoderLM(config), _divide(whole, validation, recipe, seed, enough=256)
    for fewer in (1, 4, 16):  # in a text of many copies, each held-out passage costs training as many
        parts = plain if fewer == 1 else _divide(whole, validation, recipe, seed, enough=256, fewer=fewer)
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


def pairs_job(
    pairs: Sequence[Pair],
    validation_pairs: Sequence[Pair] | None,
    recipe: Recipe,
    seed: int,
    layout: tuple[Tokenizer, Seq2SeqConfig] | None = None,
) -> Job:
    """`layout` is worked out from the pairs, unless a run that is resumed has one already."""
    tokenizer, config = layout or layout_of(pairs, recipe)
    validation = pair_examples(validation_pairs, tokenizer, config, recipe) if validation_pairs else None
    parts = _divide(pair_examples(pairs, tokenizer, config, recipe), validation, recipe, seed, enough=1000)
    torch.manual_seed(seed)
    return Job(Seq2Seq(config), tokenizer, *parts, len(parts[0]))


def layout_of(pairs: Sequence[Pair], recipe: Recipe) -> tuple[Tokenizer, Seq2SeqConfig]:
    """The vocabulary, and a config with the lengths and the way of reading that suit these pairs."""
    questions, answers = _joined(pairs)
    equals_in_source = bool(re.search("=[^\0]|(^|\0)=", questions))
    if not equals_in_source:
        questions = re.sub(r"(?<!\s)\s*=", "", questions)
    spaces_matter = " " in questions and _spaces_could_matter(questions, answers)
    if " " in questions and not spaces_matter:
        questions = SPARE_SPACES.sub("", questions)
    tokenizer = Tokenizer.from_text({*questions, *answers, "="} - {"\0"})  # with "=", sums get the tutorial's 16 tokens
    asked, answered = (Counter(len(found[0]) for found in re.finditer("[^\0]+", side)) for side in (questions, answers))
    return tokenizer, Seq2SeqConfig(
        len(tokenizer),
        source_length=max(asked, default=0),
        target_length=max(answered, default=0),
        usual_length=_usual_length(asked),
        equals_in_source=equals_in_source,
        spaces_matter=spaces_matter,
        **recipe.model,
    )


def _joined(pairs: Sequence[Pair]) -> tuple[str, str]:
    """All questions and all answers, with a NUL between each two. `join` would first make a list of them."""
    questions, answers = bytearray(), bytearray()
    for question, answer in pairs:
        questions += f"{question}\0".encode()
        answers += f"{answer}\0".encode()
    return questions[:-1].decode(), answers[:-1].decode()


def _spaces_could_matter(questions: str, answers: str) -> bool:
    """They cannot in arithmetic, unless they part two numbers or the answers echo them."""
    is_arithmetic = not re.search(r"(^|\0)[^\d\0]+(\0|$)", questions)
    return not is_arithmetic or bool(re.search(r"\d +\d", questions) or SPARE_SPACES.search(answers))


def _usual_length(counts: Counter[int]) -> int | None:
    """The second length to pad to, if one would spare the encoder a third of its reading."""
    longest, fitting, saved = max(counts, default=0), 0, {0: counts.total() * max(counts, default=0) / 3}
    for length in sorted(counts):
        fitting += counts[length]
        saved[length] = fitting * (longest - length)
    return max(saved, key=saved.__getitem__) or None


def text_examples(text: str, tokenizer: Tokenizer, config: LMConfig, recipe: Recipe) -> Windows:
    return Windows(tokenizer.encode_long(text), _window(config, recipe))


def pair_examples(pairs: Sequence[Pair], tokenizer: Tokenizer, config: Seq2SeqConfig, recipe: Recipe) -> Pairs:
    return Pairs(pairs, tokenizer, config, config.pad_id if recipe.filler else IGNORE)


def _window(config: LMConfig, recipe: Recipe) -> int:
    return min(recipe.window or config.context, config.context)


def _divide(
    data: Windows | Pairs, validation: Examples | None, recipe: Recipe, seed: int, enough: int, fewer: int = 1
) -> Parts:
    """Training, held-out and validation examples. A share is cut off only until it has `enough` to judge by."""
    shorter = {"passage": 1024 // fewer} if fewer > 1 else {}
    if validation is None:
        data, validation = data.split(min(0.1, 5 * enough / len(data)) / fewer, seed, **shorter)
    if recipe.epochs:  # nothing is decided on the way, so the validation data can be watched
        return data, validation, validation
    data, held_out = data.split(min(0.05, enough / len(data)) / fewer, seed, **shorter)
    return data, held_out, validation
