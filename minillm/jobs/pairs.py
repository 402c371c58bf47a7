"""Runs in which a model learns to answer questions."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..data import Examples, Pair, Pairs, Tokenizer, as_question, random_tokens, sums, teacher_inputs
from ..data.layout import grouped, layout_of, padded_length, tidy
from ..data.pair_file import PairFile
from ..data.pairs import fingerprints
from ..errors import InputError, blaming
from ..metrics import IGNORE, Score
from ..model.config import Seq2SeqConfig
from ..model.decoding import free_run
from ..model.lm import DecoderLM
from ..model.seq2seq import Seq2Seq
from ..recipes import Recipe
from .architectures import ARCHITECTURES, TransformerConfig, architecture_of
from .job import Job, divide
from .kind import Files, Kind, Reading, Source, digest_of

SUMS = 50_000  # as many as the peek tutorial's two files hold
ENOUGH = 1000  # pairs to steer by
ANSWERED_AT_ONCE = 256


class PairsKind(Kind):
    name = command = "seq2seq"
    model_class: Any = Seq2Seq
    config_class: Any = Seq2SeqConfig
    sizes: tuple[str, ...] = ("width", "hidden", "layers")
    accuracies = ("token_accuracy", "sequence_accuracy", "exact_match")
    unscored_note = "Counted as wrong: {:,} pairs that are too long or hold an unknown character."

    def source(self, files: Files, recipe: Recipe, seed: int, saved: tuple[Any, Any] | None = None) -> Source:
        return pairs_source(*read_pairs(files), recipe, seed, saved)

    def scorable(
        self, path: Path, given: Reading, remembered: Reading, tokenizer: Tokenizer, config: Any, recipe: Recipe
    ) -> tuple[Examples, int]:
        pairs = _read_like_training(path, remembered) if given == Reading() else PairFile(path, **asdict(given))
        unscored = pairs.drop_unfit(tokenizer, config)
        return pair_examples(pairs, tokenizer, config, recipe), unscored

    def counting(self, score: Score, unscored: int) -> Score:
        """A pair that the model cannot read or write is one that it gets wrong."""
        return score + Score(sequences=unscored)

    def headline(self, score: Score) -> str:
        return f"exact match {score.exact_match:.2%} ({score.exact_sequences:,} of {score.sequences:,})"

    def measures(self, score: Score) -> dict[str, float]:
        return {name: getattr(score, name) for name in (*reversed(self.accuracies), "loss")} | asdict(score)

    def responses(self, model: Any, tokenizer: Any, prompts: dict[str, str], sampling: dict[str, Any]) -> Iterator[str]:
        if sampling:
            raise InputError("a seq2seq gives its one best answer, so it takes no sampling options")
        if tokenizer is None:
            raise InputError("this model has no vocabulary to read a question with")
        for place, prompt in prompts.items():
            with blaming(place):
                tokenizer.encode(as_question(prompt, tokenizer, model.config))
        yield from answer(model, tokenizer, list(prompts.values()))

    def example_call(self, model: Any, tokenizer: Any, prompt: str | None) -> tuple[list[Tensor], Tensor | None]:
        """The model is fed its own answer."""
        if prompt is None:
            return self._random_inputs(model), None
        questions = [as_question(prompt, tokenizer, model.config)]
        return architecture_of(model.config).answer(model, tokenizer, questions)[0], None

    def _random_inputs(self, model: Any) -> list[Tensor]:
        source = random_tokens(1, model.config.source_length, model.config.vocab_size, seed=0)
        return [source, teacher_inputs(free_run(model, source), model.config.bos_id)]

    def arch_of(self, config: Any) -> str:
        return "peek" if config.peek else "plain"

    def tutorial_call(self, model: Any) -> tuple[list[Tensor], Tensor | None]:
        V = model.config.vocab_size
        source, targets = random_tokens(32, 10, V, seed=0), random_tokens(32, 4, V, seed=1)
        return [source, teacher_inputs(targets, model.config.bos_id)], None


class TransformerKind(PairsKind):
    name, model_class, config_class = "transformer", DecoderLM, TransformerConfig
    sizes = (*PairsKind.sizes, "heads")

    def _random_inputs(self, model: Any) -> list[Tensor]:
        return [random_tokens(1, model.config.context, model.config.vocab_size, seed=0)]

    def arch_of(self, config: Any) -> str:
        return self.name


def read_pairs(files: Files) -> tuple[Sequence[Pair], PairFile | None]:
    pairs = PairFile(files.train, **asdict(files.reading)) if files.train else sums(SUMS)
    return pairs, _read_like_training(files.validation, files.reading) if files.validation else None


def _read_like_training(path: Path, reading: Reading) -> PairFile:
    """With the training file's options or, if it is a plainer file than that, with none."""
    try:
        return PairFile(path, **asdict(reading))
    except InputError as error:
        try:
            return PairFile(path)
        except InputError:
            raise error from None


def pairs_source(
    pairs: Sequence[Pair], validation: PairFile | None, recipe: Recipe, seed: int, saved: tuple[Any, Any] | None = None
) -> Source:
    file = pairs if isinstance(pairs, PairFile) else None
    with blaming(file and file.path):
        tokenizer, config = saved or _fitted_to(pairs, recipe)
    unscored = validation.drop_unfit(tokenizer, config) if validation else 0
    with blaming(file and file.path):
        job = pairs_job(pairs, validation, recipe, seed, (tokenizer, config))
    notes, shared = list(file.notes(config)) if file else [], 0
    if validation:
        asked, trained = (fingerprints(tidy(question, config) for question, _ in side) for side in (validation, pairs))
        if shared := int(torch.isin(asked, trained).sum()):
            notes.append(f"overlap: {shared:,} of {len(asked):,} validation questions are also in the training data")
    return Source(job, digest_of(file.text if file else "", job), shared, unscored, tuple(notes))


def pairs_job(
    pairs: Sequence[Pair],
    validation_pairs: Sequence[Pair] | None,
    recipe: Recipe,
    seed: int,
    fitted: tuple[Tokenizer, Any] | None = None,
) -> Job:
    """The tokenizer and the config are fitted to the pairs, unless they are given."""
    tokenizer, config = fitted or _fitted_to(pairs, recipe)
    validation = pair_examples(validation_pairs, tokenizer, config, recipe) if validation_pairs else None
    parts = divide(pair_examples(pairs, tokenizer, config, recipe), validation, recipe, seed, ENOUGH)
    torch.manual_seed(seed)
    return Job(architecture_of(config).model(config), tokenizer, *parts, len(parts[0]))


def _fitted_to(pairs: Sequence[Pair], recipe: Recipe) -> tuple[Tokenizer, Any]:
    tokenizer, layout = layout_of(pairs)
    return tokenizer, ARCHITECTURES[recipe.architecture].config(len(tokenizer), **layout, **recipe.model)


def pair_examples(pairs: Sequence[Pair], tokenizer: Tokenizer, config: Any, recipe: Recipe) -> Pairs:
    return architecture_of(config).examples(pairs, tokenizer, config, config.pad_id if recipe.filler else IGNORE)


def answer(model: Seq2Seq | DecoderLM, tokenizer: Tokenizer, questions: str | Sequence[str]) -> list[str]:
    """One answer a question. A single string is a batch of one."""
    config: Any = getattr(model, "config", None)
    architecture = architecture_of(config)
    if not isinstance(tokenizer, Tokenizer) or len(tokenizer) != config.vocab_size:
        raise InputError(f"answer needs the model's own tokenizer, of {config.vocab_size} tokens")
    typed = [questions] if isinstance(questions, str) else questions
    questions = [as_question(question, tokenizer, config) for question in typed]
    written: dict[int, str] = {}
    for places in grouped(padded_length(question, config) for question in questions):
        for start in range(0, len(places), ANSWERED_AT_ONCE):
            batch = places[start : start + ANSWERED_AT_ONCE]
            _, rows = architecture.answer(model, tokenizer, [questions[place] for place in batch])
            written |= dict(zip(batch, map(tokenizer.decode, rows), strict=True))
    texts = [written[place] for place in range(len(questions))]
    return [text[::-1] for text in texts] if config.reverse_target else texts
