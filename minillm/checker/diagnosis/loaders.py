"""Tries a script's loader on its last items, which the first steps do not reach."""

from contextlib import suppress
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, Subset, default_collate

from ...probe.operations import tensors_in
from ...probe.script.run import Run


def ends_short(loader: DataLoader | None) -> bool:
    """Whether its data's last item cannot be stacked with the others, although those from the first half can."""
    if loader is None or loader.collate_fn is not default_collate or isinstance(loader.dataset, IterableDataset):
        return False
    data: Any = loader.dataset
    while isinstance(data, Subset):
        data = data.dataset
    with suppress(Exception):  # the user's code, on items that the script may never ask for
        places = 0, len(data) // 4, len(data) // 2, len(data) - 1
        *others, last = (tuple(x.shape for x in tensors_in(default_collate([data[place]]))) for place in places)
        return len(set(others)) == 1 and last not in others
    return False


def filler(run: Run) -> int | None:
    """The id of the rows that a loader's own `collate_fn` makes up for a short last batch, if the loss counts it."""
    loader: Any = run.loader
    if loader is None or not run.alignments or loader.collate_fn is default_collate or loader.drop_last:
        return None
    rows = len(run.alignments[0].ids)
    with suppress(Exception):  # the user's code
        size = len(loader.dataset)
        last = range(size - (size % loader.batch_size or loader.batch_size), size)
        for x in tensors_in(loader.collate_fn([loader.dataset[place] for place in last])):
            if x.dtype == torch.int64 and x.dim() == 2 and x.shape.count(rows) == 1 and x.max() > 1:
                first, row = (x if len(x) == rows else x.T)[[0, -1]]
                is_made_up = len(row) > 2 and len(row.unique()) == 1 < len(first.unique())
                if is_made_up and not any(row[0].item() in (-100, *each.ignored.unique()) for each in run.alignments):
                    return int(row[0])
    return None
