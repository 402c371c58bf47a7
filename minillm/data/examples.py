"""Examples and their labels. A batch is `(*inputs, labels)`, whichever model it is for."""

import random
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import InputError
from ..metrics import IGNORE

Batch = tuple[Tensor, ...]
PASSAGE = 1024  # tokens that are held out together
CUT_STRIDE = 37  # how far a text's windows move each epoch; a prime, so that they reach every offset


class Examples(ABC):
    has_answers = False  # whether a model is judged on what it writes by itself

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


def next_token_labels(ids: Tensor, filler: int = IGNORE) -> Tensor:
    """The ids shifted left. Nothing follows the last position, so it gets `filler`."""
    return F.pad(ids[:, 1:], (0, 1), value=filler)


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
        offset = epoch * CUT_STRIDE % self.length  # cut elsewhere each epoch, or the model learns the cuts
        places = (rows * self.length + offset)[:, None] + torch.arange(self.length + 1)
        window = self.ids[places.clamp(max=len(self.ids) - 1)].long()
        return window[:, :-1], window[:, 1:].masked_fill(places[:, 1:] >= len(self.ids), IGNORE)

    def split(self, share: float, seed: int, passage: int = PASSAGE) -> tuple[Windows, Windows]:
        """The rest and a held-out share, as passages from all over the text: its end alone may be unlike the rest."""
        if len(self.ids) < 4:
            raise InputError("too little text to hold any out")
        passages = self.ids.split(min(passage, max(2, len(self.ids) // 20)))
        whole = range(len(passages) - 1)  # the last may be short
        held = set(random.Random(seed).sample(whole, max(1, round(share * len(whole)))))
        rest = [text for place, text in enumerate(passages) if place not in held]
        return replace(self, ids=torch.cat(rest)), replace(self, ids=torch.cat([passages[p] for p in sorted(held)]))
