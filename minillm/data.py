"""Examples and their labels. A batch is `(*inputs, labels)`, whichever model it is for."""

import hashlib
import random
import re
from abc import ABC, abstractmethod
from array import array
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from .limits import InputError, require_length
from .seq2seq import Seq2SeqConfig
from .tokenizer import Tokenizer

IGNORE = -100  # a label that carries no loss
Batch = tuple[Tensor, ...]
Pair = tuple[str, str]


SPARE_SPACES = re.compile(r"\s+(?=[-+*/×÷^%()=\s])|(?<=[-+*/×÷^%()=])\s+")  # around a sign, or doubled


class Examples(ABC):
    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def batch(self, rows: Tensor, epoch: int = 0) -> Batch: ...

    def parts(self, rows: Tensor, epoch: int = 0) -> list[Batch]:
        """These rows, in as many batches as they have shapes."""
        return [self.batch(rows, epoch)]


def batches(examples: Examples, size: int, rank: int = 0, processes: int = 1) -> Iterator[Batch]:
    """Every example once. Several processes take the batches in turn."""
    for rows in torch.arange(len(examples)).split(size)[rank::processes]:
        yield from examples.parts(rows)


def grouped(keys: Iterable[Hashable]) -> list[list[int]]:
    """The places of equal keys."""
    places = defaultdict(list)
    for place, key in enumerate(keys):
        places[key].append(place)
    return list(places.values())


def next_token_labels(ids: Tensor, filler: int = IGNORE) -> Tensor:
    """The ids shifted left. Nothing follows the last position, so it gets `filler`."""
    return F.pad(ids[:, 1:], (0, 1), value=filler)


def teacher_inputs(targets: Tensor, bos_id: int) -> Tensor:
    """The targets shifted right, behind BOS: at each step the decoder is told the true previous token."""
    return F.pad(targets[:, :-1], (1, 0), value=bos_id)


@dataclass(frozen=True)
class Rows(Examples):
    """Sequences that have nothing to do with each other."""

    ids: Tensor  # (N, T)
    filler: int = IGNORE

    def __len__(self) -> int:
        return len(self.ids)

    def batch(self, rows: Tensor, epoch: int = 0) -> Batch:
        return self.ids[rows], next_token_labels(self.ids[rows], self.filler)


@dataclass(frozen=True)
class Windows(Examples):
    """One long text, cut into windows. In epoch 0 every token but the first is a label exactly once."""

    ids: Tensor  # (N,)
    length: int

    def __len__(self) -> int:
        return -(-(len(self.ids) - 1) // self.length)

    def batch(self, rows: Tensor, epoch: int = 0) -> Batch:
        offset = epoch * 37 % self.length  # cut elsewhere each epoch, or the model learns the cuts
        places = (rows * self.length + offset)[:, None] + torch.arange(self.length + 1)
        window = self.ids[places.clamp(max=len(self.ids) - 1)].long()
        return window[:, :-1], window[:, 1:].masked_fill(places[:, 1:] >= len(self.ids), IGNORE)

    def split(self, share: float, seed: int, passage: int = 1024) -> tuple["Windows", "Windows"]:
        """The rest and a held-out share, as passages from all over the text: its end alone may be unlike the rest."""
        if len(self.ids) < 4:
            raise InputError("too little text to hold any out")
        passages = self.ids.split(min(passage, max(2, len(self.ids) // 20)))
        whole = range(len(passages) - 1)  # the last may be short
        held = set(random.Random(seed).sample(whole, max(1, round(share * len(whole)))))
        rest = [text for place, text in enumerate(passages) if place not in held]
        return replace(self, ids=torch.cat(rest)), replace(self, ids=torch.cat([passages[p] for p in sorted(held)]))


@dataclass(frozen=True)
class Pairs(Examples):
    """Questions and answers. The first PAD after an answer is a label, because it teaches the decoder to stop."""

    pairs: Sequence[Pair]
    tokenizer: Tokenizer
    config: Seq2SeqConfig
    filler: int = IGNORE  # the label of the padding after that
    chosen: Tensor | None = None  # which of `pairs`; None is all

    def __len__(self) -> int:
        return len(self.pairs if self.chosen is None else self.chosen)

    def parts(self, rows: Tensor, epoch: int = 0) -> list[Batch]:
        """A long pair goes apart, or all the others would be padded to its length."""
        pairs = self._read(rows)
        sizes = ((padded_length(question, self.config), (len(answer) // 16).bit_length()) for question, answer in pairs)
        return [self._encode([pairs[place] for place in places]) for places in grouped(sizes)]

    def batch(self, rows: Tensor, epoch: int = 0) -> Batch:
        return self._encode(self._read(rows))

    def _read(self, rows: Tensor) -> list[Pair]:
        pairs = (self.pairs[row] for row in (rows if self.chosen is None else self.chosen[rows]).tolist())
        return [(tidy(question, self.config), answer) for question, answer in pairs]

    def _encode(self, pairs: list[Pair]) -> Batch:
        source = encode_questions([question for question, _ in pairs], self.tokenizer, self.config)
        answers = [answer[::-1] if self.config.reverse_target else answer for _, answer in pairs]
        steps = self.config.target_length
        if self.filler == IGNORE:  # nothing is learnt after the longest answer's PAD
            steps = min(steps, max(map(len, answers)) + 1)
        targets = self.tokenizer.pad(answers, steps)
        previous = teacher_inputs(targets, self.config.bos_id)
        return source, previous, targets.masked_fill(previous == self.config.pad_id, self.filler)

    def split(self, share: float, seed: int) -> tuple["Pairs", "Pairs"]:
        """The rest and a held-out share. All copies of a question fall on one side, and b+a on the side of a+b."""
        rows = torch.arange(len(self)) if self.chosen is None else self.chosen
        questions = (tidy(question, self.config) for question, _ in self.pairs)
        keys = fingerprints(("+".join(sorted(question.split("+"))) for question in questions), seed)[rows]
        distinct = keys.unique()
        if len(distinct) < 2:
            raise InputError("too few different questions to hold any out")
        held = keys <= distinct[int(share * (len(distinct) - 1))]
        return replace(self, chosen=rows[~held]), replace(self, chosen=rows[held])


def tidy(question: str, config: Seq2SeqConfig) -> str:
    """Without what is only a way of writing it, so that "1 + 1 =" is "1+1" in training and ever after."""
    if not config.equals_in_source:
        question = question.removesuffix("=").rstrip()
    return SPARE_SPACES.sub("", question) if " " in question and not config.spaces_matter else question


def padded_length(question: str, config: Seq2SeqConfig) -> int:
    """It follows from the question alone: the encoder reads padding, so other questions must not add any."""
    return config.usual_length if config.usual_length and len(question) <= config.usual_length else config.source_length


def as_question(typed: str, tokenizer: Tokenizer, config: Seq2SeqConfig) -> str:
    """What somebody typed, as the model met its questions in training."""
    question = tidy(tokenizer.as_typed(typed.strip()), config)
    if "=" in question and not config.equals_in_source:
        raise InputError("the model has never seen a question with '=' in it")
    if not question:
        raise InputError("the question is empty")
    require_length("question", question, config.source_length)
    return question


def encode_questions(questions: Sequence[str], tokenizer: Tokenizer, config: Seq2SeqConfig) -> Tensor:
    """For questions of one padded length. Reversal comes after padding, so the padding is read first."""
    padded = tokenizer.pad(questions, padded_length(max(questions, key=len), config))
    return padded.flip(-1) if config.reverse_source else padded


def fingerprints(texts: Iterable[str], seed: int = 0) -> Tensor:
    """A seeded 56-bit hash of each text, a tenth of the size of a set of them."""
    digests = (hashlib.blake2b(f"{seed} {text}".encode(), digest_size=7).digest() for text in texts)
    return torch.frombuffer(array("q", map(int.from_bytes, digests)), dtype=torch.int64)


def random_tokens(rows: int, length: int, vocab_size: int, seed: int) -> Tensor:
    return torch.randint(vocab_size, (rows, length), generator=torch.Generator().manual_seed(seed))


def sums(count: int, digits: int = 3, seed: int = 0) -> list[Pair]:
    """Different sums, even with the operands swapped. An operand's length is drawn first, so many are short."""
    if count > 10**digits * (10**digits + 1) // 2:
        raise InputError(f"there are fewer than {count:,} different sums of {digits}-digit numbers")
    draw = random.Random(seed)
    found: dict[tuple[int, int], Pair] = {}
    while len(found) < count:
        a, b = (draw.randrange(10 ** draw.randint(1, digits)) for _ in range(2))
        found.setdefault((min(a, b), max(a, b)), (f"{a}+{b}", str(a + b)))
    return list(found.values())


def default_text() -> str:
    """Python's own help topics, so that nothing is downloaded."""
    from pydoc_data.topics import topics

    return "\n".join(dict.fromkeys(topics.values()))  # some topics are listed under two names
