"""A model's own answers to a batch of questions."""

from typing import Any

import torch
from torch import Tensor

from ..data.continuations import without_answers
from ..fast.generation import replayed
from ..metrics import IGNORE
from ..model.decoding import evaluating, free_run
from ..model.lm import DecoderLM


def filled_in(model: DecoderLM, rows: Tensor, pad_id: int) -> Tensor:
    """Writes the best tokens over each row's padding, until it writes a PAD. The questions may differ in length."""
    text, starts = rows.clone(), (rows != pad_id).sum(dim=1)
    with evaluating(model):
        quick = replayed(model, len(text), shortest := int(starts.min()), room=text.size(1) - 1)
        cache = quick.new_cache()
        for end in range(shortest, text.size(1)):
            if not (goes_on := text[:, end - 1] != pad_id).any():
                break
            best = quick(text[:, cache[0].length : end], cache)[:, -1].argmax(dim=-1)
            text[:, end] = torch.where(goes_on & (end >= starts), best, text[:, end])
    return text


def written(model: Any, first_input: Tensor, labels: Tensor, logits: Tensor) -> Tensor:
    """What the model writes by itself, laid out as the labels are.

    A row whose every label is already the best token in `logits` would be written the same, so it is not run again.
    """
    pad, answers = model.config.pad_id, labels.clone()
    astray = ((logits.argmax(dim=-1) != labels) & (labels != IGNORE)).any(dim=1)
    if astray.any() and isinstance(model, DecoderLM):
        answers[astray] = filled_in(model, without_answers(first_input[astray], labels[astray], pad), pad)[:, 1:]
    elif astray.any():
        answers[astray] = free_run(model, first_input[astray], labels.size(1))
    return answers
