"""The data that a command trains on or scores: the user's files, or what needs no download."""

import hashlib
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..data import Pair, default_text, fingerprints, sums, tidy
from ..files import read_scorable, read_text
from ..jobs import Job, layout_of, noise_job, pairs_job, text_job
from ..limits import InputError, blaming
from ..pair_file import PairFile
from ..recipes import Recipe
from ..tokenizer import Tokenizer
from .progress import note

SUMS = 50_000  # as many as the peek tutorial's two files hold
PASSAGES, PASSAGE = 50, 200  # how many pieces of a validation text are looked for in the training text; their length


@dataclass(frozen=True)
class Source:
    job: Job
    digest: str = ""  # of the training data, so that a run resumes only on the same
    overlap: int = 0  # validation questions, or sampled passages, that the training data also holds
    unscored: int = 0  # validation pairs or characters that the model could not read or write
    first_pair: str = ""  # as it was read, to show the user


def read_source(args: Namespace, recipe: Recipe, seed: int, layout: Any = None) -> Source:
    """`layout` is a resumed seq2seq's tokenizer and config."""
    if args.kind == "seq2seq":
        return pairs_source(*read_pairs(args), recipe, seed, args.file, layout)
    require_no_table_options(args)
    if recipe.filler and not args.file:
        if args.val:
            raise InputError("--val needs a training file, as the tutorial's random tokens are not text")
        return Source(noise_job(recipe, seed))
    text = read_text(args.file) if args.file else default_text()
    with blaming(args.file):
        tokenizer = Tokenizer.from_text(text, specials=False)
    validation, unscored = read_scorable(args.val, tokenizer) if args.val and text else (None, 0)
    with blaming(args.file):
        job = text_job(text, validation, tokenizer, recipe, seed)
    return Source(job, _digest(text, job), _shared_passages(text, validation) if validation else 0, unscored)


def require_no_table_options(args: Namespace) -> None:
    if args.separator or args.columns:
        raise InputError("--separator and --columns are for a file of pairs, and a language model reads plain text")


def read_pairs(args: Namespace) -> tuple[Sequence[Pair], PairFile | None]:
    pairs = PairFile(args.file, args.separator, args.columns) if args.file else sums(SUMS)
    return pairs, read_like_training(args.val, args.separator, args.columns) if args.val else None


def read_like_training(path: Path, separator: str | None, columns: Any) -> PairFile:
    """With the training file's options or, if it is a plainer file than that, with none."""
    try:
        return PairFile(path, separator, columns)
    except InputError as error:
        try:
            return PairFile(path)
        except InputError:
            raise error from None


def pairs_source(
    pairs: Sequence[Pair], validation: PairFile | None, recipe: Recipe, seed: int, path: Path, layout: Any = None
) -> Source:
    with blaming(path):
        tokenizer, config = layout or layout_of(pairs, recipe)
    unscored = validation.drop_unfit(tokenizer, config) if validation else 0
    with blaming(path):
        job = pairs_job(pairs, validation, recipe, seed, (tokenizer, config))
    text, first_pair, shared = "", "", 0
    if isinstance(pairs, PairFile):
        header = f", below the column names on line {pairs.header}" if pairs.header else ""
        text, first_pair = pairs.text, f"{tidy(pairs[0][0], config)!r} -> {pairs[0][1]!r}{header}"
        if number := pairs.formatted_number():
            first_pair += f"\nwarning: answers are learnt as written, and that includes the format of {number!r}"
    if validation:
        asked, trained = (fingerprints(tidy(question, config) for question, _ in side) for side in (validation, pairs))
        if shared := int(torch.isin(asked, trained).sum()):
            note(f"overlap: {shared:,} of {len(asked):,} validation questions are also in the training data")
    return Source(job, _digest(text, job), shared, unscored, first_pair)


def _shared_passages(text: str, validation: str) -> int:
    starts = range(0, max(1, len(validation) - PASSAGE), max(PASSAGE, len(validation) // PASSAGES))
    if shared := sum(validation[start : start + PASSAGE] in text for start in starts):
        note(f"overlap: {shared} of {len(starts)} sampled validation passages are also in the training data")
    return shared


def _digest(text: str, job: Job) -> str:
    """The number of examples tells whether a validation share was cut off."""
    return f"{hashlib.sha256(text.encode()).hexdigest()} {job.size}"
