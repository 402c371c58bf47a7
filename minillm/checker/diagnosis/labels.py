"""Works out what a model's batches teach."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice

import torch

from ...errors import InputError
from ...probe.crash import their_code
from ...probe.operations import tensors_in
from ..law import Broken, NotChecked
from ..subject import Subject
from .losses import Loss

CAUSES = {  # by how many places the labels are from their inputs
    0: "the labels are not shifted, so the model learns to copy.",
    1: "the labels are shifted twice: by the batches, and again by the model's loss.",
    2: "the labels are shifted twice.",
    -1: "the labels are shifted the wrong way, so the model learns the previous token.",
}


def loss_shifts(model: Subject) -> bool:
    """Whether the model, or its loss, shifts the labels itself."""
    if model.shifts_its_target:
        return True
    with suppress(NotChecked):
        return bool((fit := Loss(model).as_cross_entropy()) and fit.shift)
    return False


def labelled_rows(model: Subject, batches: Iterable) -> Iterator[tuple[list[int], list[int]]]:
    """Inputs and labels from the first few of the adapter's batches."""
    with their_code():
        first = list(islice(batches, 8))
    for batch in first:
        if isinstance(batch, Mapping) and {"input_ids", "labels"} <= batch.keys():
            batch = batch.get("decoder_input_ids", batch["input_ids"]), batch["labels"]
        last_two = [torch.atleast_2d(tensor) for tensor in tensors_in(batch)][-2:]
        if len(last_two) < 2 or last_two[0].shape != last_two[1].shape or last_two[0].dim() != 2:
            shapes = [tuple(tensor.shape) for tensor in tensors_in(batch)]
            raise InputError(f"each batch must end in inputs and labels of one shape (B, T), but one holds {shapes}")
        inputs, labels = (tensor.t() if model.convention.call.sequence_first else tensor for tensor in last_two)
        yield from zip(inputs.tolist(), labels.tolist(), strict=True)


def scored(inputs: list[int], labels: list[int], shift: int) -> list[int]:
    """The positions whose label can be compared with the input `shift` later: not ignored, and not among padding."""

    def unpadded(row: list[int]) -> int:
        return next((t for t in range(len(row), 0, -1) if row[t - 1] != row[-1]), 0)

    end = min(unpadded(labels), unpadded(inputs) - shift)
    return [t for t in range(max(0, -shift), end) if labels[t] > 0]  # 0, -1 and -100 are the usual fillers


def mislabelled(rows: list[tuple[list[int], list[int]]], row: int, t: int, shift: int) -> Broken:
    found = (s for s in CAUSES if all(y[u] == x[u + s] for x, y in rows for u in scored(x, y, s)))
    inputs, labels = rows[row]
    start = max(0, t - 1)
    return Broken(
        f"in row {row} the label at position {t} is {labels[t]}, but should be token {t + shift}, {inputs[t + shift]}",
        counterexample=f"from position {start}, inputs {inputs[start : t + 4]} have labels {labels[start : t + 4]}",
        cause=next(
            (CAUSES[each] + (" If your loss shifts them, pass it as `loss`." if not each else "") for each in found),
            "inputs and labels are cut, shuffled or reshaped separately.",
        ),
    )
