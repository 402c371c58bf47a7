"""Questions and answers as rows of text, for a model that has only a decoder."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..metrics import IGNORE
from .examples import Batch
from .layout import Layout, Pair
from .pairs import Pairs
from .tokenizer import Tokenizer

AROUND_A_QUESTION = 2  # BOS and EOS


def encode_rows(pairs: Sequence[Pair], tokenizer: Tokenizer, layout: Layout, room: int) -> tuple[Tensor, Tensor]:
    """BOS, the question, EOS, the answer and at least `room` PADs; and the place of each row's answer.

    Padding comes last, where the causal mask hides it. Without BOS, nothing would show where the question starts.
    """
    rows, starts = [], torch.tensor([len(question) + AROUND_A_QUESTION for question, _ in pairs])
    width = max(len(question) + len(answer) for question, answer in pairs) + AROUND_A_QUESTION + room
    for question, answer in pairs:
        asked = tokenizer.encode(question[::-1] if layout.reverse_source else question)
        answered = tokenizer.encode(answer[::-1] if layout.reverse_target else answer)
        row = [tokenizer.bos_id, *asked, tokenizer.eos_id, *answered]
        rows.append(row + [tokenizer.pad_id] * (width - len(row)))
    return torch.tensor(rows), starts


class Continuations(Pairs):
    """Only the answer carries a loss, and the PAD that ends it."""

    def _encode(self, pairs: list[Pair]) -> Batch:
        rows, starts = encode_rows(pairs, self.tokenizer, self.layout, room=1)
        ids, labels = rows[:, :-1], rows[:, 1:].masked_fill(rows[:, :-1] == self.tokenizer.pad_id, self.filler)
        return ids, labels.masked_fill(torch.arange(1, rows.size(1)) < starts[:, None], IGNORE)


def without_answers(ids: Tensor, labels: Tensor, pad_id: int) -> Tensor:
    """The questions of a batch, with room for answers as long as the labels."""
    is_answer = (labels != IGNORE).cumsum(dim=1) > 0
    return F.pad(ids, (0, 1)).masked_fill(F.pad(is_answer, (1, 0)), pad_id)
