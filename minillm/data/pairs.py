"""Questions and answers as examples."""

import hashlib
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import InputError
from ..metrics import IGNORE
from .examples import Batch, Examples
from .layout import Layout, Pair, encode_questions, grouped, padded_length, tidy
from .tokenizer import Tokenizer

SHORT_ANSWER = 16  # characters; answers up to this, up to twice this, and so on, are batched apart


def teacher_inputs(targets: Tensor, bos_id: int) -> Tensor:
    """The targets shifted right, behind BOS: at each step the decoder is told the true previous token."""
    return F.pad(targets[:, :-1], (1, 0), value=bos_id)


@dataclass(frozen=True)
class Pairs(Examples):
    """Questions and answers. The first PAD after an answer is a label, because it teaches the decoder to stop."""

    pairs: Sequence[Pair]
    tokenizer: Tokenizer
    layout: Layout
    filler: int = IGNORE  # the label of the padding after that
    chosen: Tensor | None = None  # which of `pairs`; None is all

    has_answers = True

    def __len__(self) -> int:
        return len(self.pairs if self.chosen is None else self.chosen)

    def parts(self, rows: Tensor, epoch: int = 0) -> list[Batch]:
        """A long pair goes apart, or all the others would be padded to its length."""
        pairs = self._read(rows)
        sizes = (
            (padded_length(question, self.layout), (len(answer) // SHORT_ANSWER).bit_length())
            for question, answer in pairs
        )
        return [self._encode([pairs[place] for place in places]) for places in grouped(sizes)]

    def batch(self, rows: Tensor, epoch: int = 0) -> Batch:
        return self._encode(self._read(rows))

    def _read(self, rows: Tensor) -> list[Pair]:
        pairs = (self.pairs[row] for row in (rows if self.chosen is None else self.chosen[rows]).tolist())
        return [(tidy(question, self.layout), answer) for question, answer in pairs]

    def _encode(self, pairs: list[Pair]) -> Batch:
        source = encode_questions([question for question, _ in pairs], self.tokenizer, self.layout)
        answers = [answer[::-1] if self.layout.reverse_target else answer for _, answer in pairs]
        steps = self.layout.target_length
        if self.filler == IGNORE:  # nothing is learnt after the longest answer's PAD
            steps = min(steps, max(map(len, answers)) + 1)
        targets = self.tokenizer.pad(answers, steps)
        previous = teacher_inputs(targets, self.tokenizer.bos_id)
        return source, previous, targets.masked_fill(previous == self.tokenizer.pad_id, self.filler)

    def split(self, share: float, seed: int) -> tuple[Pairs, Pairs]:
        """The rest and a held-out share. All copies of a question fall on one side, and b+a on the side of a+b."""
        rows = torch.arange(len(self)) if self.chosen is None else self.chosen
        questions = (tidy(question, self.layout) for question, _ in self.pairs)
        keys = fingerprints(("+".join(sorted(question.split("+"))) for question in questions), seed)[rows]
        distinct = keys.unique()
        if len(distinct) < 2:
            raise InputError("too few different questions to hold any out")
        held = keys <= distinct[int(share * (len(distinct) - 1))]
        return replace(self, chosen=rows[~held]), replace(self, chosen=rows[held])


def fingerprints(texts: Iterable[str], seed: int = 0) -> Tensor:
    """A seeded 56-bit hash of each text, a tenth of the size of a set of them."""
    digests = (hashlib.blake2b(f"{seed} {text}".encode(), digest_size=7).digest() for text in texts)
    return torch.frombuffer(array("q", map(int.from_bytes, digests)), dtype=torch.int64)
