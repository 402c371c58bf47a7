"""The data that a command trains on: the user's files, or what needs no download."""

import hashlib
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from ..data import Pair, default_text, fingerprints, sums
from ..files import PairFile, read_text
from ..jobs import Job, noise_job, pairs_job, text_job
from ..limits import InputError, blaming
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


def read_source(args: Namespace, recipe: Recipe, seed: int) -> Source:
    if args.kind == "seq2seq":
        return pairs_source(*read_pairs(args), recipe, seed, args.file)
    if args.separator:
        raise InputError("--separator is for a file of pairs, and a language model reads plain text")
    if recipe.filler and not args.file:
        if args.val:
            raise InputError("--val needs a training file, as the tutorial's random tokens are not text")
        return Source(noise_job(recipe, seed))
    text = read_text(args.file) if args.file else default_text()
    with blaming(args.file):
        tokenizer = Tokenizer.from_text(text, specials=False)
    validation = read_text(args.val, tokenizer) if args.val and text else None
    with blaming(args.file):
        job = text_job(text, validation, tokenizer, recipe, seed)
    return Source(job, _digest(text, job), _shared_passages(text, validation) if validation else 0)


def read_pairs(args: Namespace) -> tuple[Sequence[Pair], PairFile | None]:
    pairs = PairFile(args.file, args.separator) if args.file else sums(SUMS)
    return pairs, PairFile(args.val, args.separator) if args.val else None


def pairs_source(pairs: Sequence[Pair], validation: PairFile | None, recipe: Recipe, seed: int, path: Path) -> Source:
    with blaming(path):
        job = pairs_job(pairs, validation, recipe, seed)
    digest = _digest(pairs.text if isinstance(pairs, PairFile) else "", job)
    if validation is None:
        return Source(job, digest)
    validation.require_fit(job.tokenizer, job.model.config)
    asked, trained = (fingerprints(question for question, _ in side) for side in (validation, pairs))
    if shared := int(torch.isin(asked, trained).sum()):
        note(f"overlap: {shared:,} of {len(asked):,} validation questions are also in the training data")
    return Source(job, digest, shared)


def _shared_passages(text: str, validation: str) -> int:
    starts = range(0, max(1, len(validation) - PASSAGE), max(PASSAGE, len(validation) // PASSAGES))
    if shared := sum(validation[start : start + PASSAGE] in text for start in starts):
        note(f"overlap: {shared} of {len(starts)} sampled validation passages are also in the training data")
    return shared


def _digest(text: str, job: Job) -> str:
    """The number of examples tells whether a validation share was cut off."""
    return f"{hashlib.sha256(text.encode()).hexdigest()} {len(job.data)}"
