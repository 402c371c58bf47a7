"""Scoring a model on examples."""

from dataclasses import astuple
from functools import lru_cache, partial
from typing import Any

import torch

from ..data import Examples, batches
from ..devices import device_of
from ..fast.generation import replayed
from ..metrics import Score, count_labels, score_predictions, summed_loss
from ..model.decoding import evaluating
from . import processes
from .answers import written

BATCH_TOKENS = 2048  # larger tensors are mapped afresh each time, which is slower


def evaluate(model: Any, examples: Examples, batch: int | None = None) -> Score:
    """Scores every example once. Answers are judged as the model writes them by itself."""
    score = Score()
    forward_for = lru_cache(1)(partial(replayed, model))  # batches of one shape share a recording
    with evaluating(model):
        for part in batches(examples, batch or _rows_at_a_time(examples), processes.rank(), processes.count()):
            *inputs, labels = (tensor.to(device_of(model)) for tensor in part)
            logits = forward_for(*inputs[0].shape)(*inputs)
            score += Score(summed_loss(logits, labels).item(), count_labels(labels))
            if examples.has_answers:
                score += score_predictions(written(model, inputs[0], labels, logits), labels, model.config.pad_id)
            else:
                score += score_predictions(logits.argmax(dim=-1), labels)
    loss_sum, *counts = processes.added(*astuple(score))
    return Score(loss_sum, *map(int, counts))


def _rows_at_a_time(examples: Examples) -> int:
    """From the first few rows, as the very first may be unusually long."""
    widths = (max(tensor.size(1) for tensor in part) for part in examples.parts(torch.arange(len(examples))[:8]))
    return max(1, BATCH_TOKENS // min(widths))
