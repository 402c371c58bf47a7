"""Finds a script's held-out data, and searches one part of its data for the rows of another."""

import math
import time
from collections.abc import Iterator, Mapping, Sized
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, Subset, SubsetRandomSampler

from ...probe import guesses
from ...probe.operations import tensors_in
from ...probe.script.alignment import as_ids
from ...probe.script.program import Program
from ...probe.script.run import Run
from ...probe.script.variables import lines_matching

MOST_TOKENS, SECONDS = 2_000_000, 0.25  # that are read of one part
WINDOW, MOST_ROWS = 32, 50  # tokens that are searched for at once; how many such rows
UNMISTAKABLE = 70  # bits in a row that two honest texts do not share


@dataclass(frozen=True)
class Part:
    """Each id is a character here, as strings can be searched quickly."""

    name: str
    text: str  # its beginning
    rows: list[str]
    size: int
    unit: str  # "tokens" or "items"

    def holds(self, rows: list[str]) -> bool:
        """Short rows recur by chance, but not all of many."""
        bits = math.log2(max(2, len(set(self.text[:10_000]))))
        long = {row for row in rows if len(row) * bits >= UNMISTAKABLE}
        if len(long) >= 3:
            least = 0.9 if len(long) < 12 else 0.7  # of windows that overlap by half, some have no trained neighbour
            return sum(row in self.text for row in long) >= least * len(long)
        short = {row for row in rows if len(row) >= 7}
        return len(short) >= 24 and all(row in self.text for row in short)

    def is_far_larger_than(self, other: Part) -> bool:
        return self.unit == other.unit != "" and self.size > 2 * other.size


def spelled(ids: Tensor) -> str:
    return "".join(map(chr, ids.flatten()[:MOST_TOKENS].long().clamp(0, 0x10FFFF).tolist()))


def _row(ids: Tensor) -> str:
    """Without its padding and its start token, and short enough to lie within a neighbouring window."""
    text = spelled(ids)
    text = text.rstrip(text[-1:]).lstrip(text[:1])
    return text[-WINDOW:] if len(text) < 24 else text[len(text) // 2 :][-WINDOW:]


def _items(data: Any) -> Iterator[Any]:
    """In the order of the text, so that the beginnings of two parts meet if any of it does."""
    if isinstance(data, DataLoader):
        chosen = Subset(data.dataset, data.sampler.indices) if isinstance(data.sampler, SubsetRandomSampler) else None
        items = _items(data.dataset if chosen is None else chosen)
        return (item if _ids_in(item) else data.collate_fn([item]) for item in items)
    if isinstance(data, Subset):
        return (data.dataset[index] for index in sorted(data.indices))
    return (data[index] for index in range(len(data)))


def _ids_in(item: Any) -> list[Tensor]:
    if isinstance(item, Mapping):
        item = list(item.values())
    if hasattr(item, "__array__") or (isinstance(item, list) and item and type(item[0]) is int):
        is_numeric = getattr(getattr(item, "dtype", None), "kind", "i") in "iuf"
        ids = as_ids(item if isinstance(item, Tensor) else torch.tensor(item)) if is_numeric else None
        return [] if ids is None else [ids]
    return [ids for each in item for ids in _ids_in(each)] if isinstance(item, list | tuple) else []


def _part(name: str, data: Any) -> Part | None:
    if isinstance(data, tuple):  # a batch
        data = next(tensors_in(data))
    if hasattr(data, "__array__") or (isinstance(data, list) and type(data[0]) is int):
        [ids] = _ids_in(data[:MOST_TOKENS])
        rows = ids.split(WINDOW)[:: 1 + len(ids) // WINDOW // MOST_ROWS] if ids.dim() == 1 else ids[:MOST_ROWS]
        return Part(name, spelled(ids), list(map(_row, rows)), len(data), "tokens" if ids.dim() == 1 else "")
    dataset = data.dataset if isinstance(data, DataLoader) else data
    if isinstance(dataset, IterableDataset | str | Mapping) or not isinstance(dataset, Sized):
        return None
    items, end = list[tuple[str, str]](), time.monotonic() + SECONDS
    for parts in map(_ids_in, _items(data)):
        if not parts or (time.monotonic() > end and len(items) > MOST_ROWS):
            break
        items.append((_row(parts[0]) if len(items) < 4 * MOST_ROWS else "", "".join(map(spelled, parts))))
    size = len(data.sampler) if isinstance(data, DataLoader) else len(data)  # type: ignore[arg-type]
    rows = [row for row, _ in items[: 4 * MOST_ROWS : 1 + min(3, len(items) // MOST_ROWS)]]
    return Part(name, "".join(text for _, text in items), rows, size, "items") if items else None


def _readable(name: str, data: Any) -> Part | None:
    """Only its name says that it is data."""
    with suppress(Exception):
        return _part(name, data)
    return None


def held_out_in(run: Run) -> list[Part]:
    """A data set that a loader draws only some rows from is not held out as a whole."""
    patterns = guesses.HELD_OUT, guesses.HELD_OUT_BATCH
    named = {id(data): (path, data) for path, data in reversed(run.variables.items()) if _fits(path, *patterns)}
    inside = {id(data.dataset) for _, data in named.values() if isinstance(data, DataLoader)}
    candidates = [each for key, each in reversed(named.items()) if key not in inside]
    return [part for part in (_readable(*each) for each in candidates[:6]) if part]


def _fits(path: str, *patterns: Any) -> bool:
    return any(pattern.fullmatch(path) for pattern in patterns)


def training_set(run: Run) -> Part | None:
    """A name alone will not do: `train_data` may be the whole, before it is split."""
    if run.loader is not None:
        return _readable("", run.loader)
    cut = {id(op.args[0]) for batch in run.batches for op in batch.operations if op.name == "getitem"}
    named = (data for path, data in run.variables.items() if _fits(path, guesses.TRAINING_DATA) and id(data) in cut)
    return _readable("", next(named, None))


def training_data_beyond(run: Run, batch: Tensor) -> str | None:
    """The name of one that holds far more than this batch. A toy's whole text may be one batch."""
    named = ((path, data) for path, data in run.variables.items() if _fits(path, guesses.TRAINING_DATA))
    parts = filter(None, (_readable(*each) for each in named))
    return next((part.name for part in parts if len(part.text) > 10 * batch.numel()), None)


def rows_trained_on(run: Run) -> list[str]:
    """Of a pair, the question: answers repeat."""
    rows = []
    for batch in run.batches:
        if batch.alignment:
            program = Program(batch)
            rows += list(batch.alignment.ids if program.source is None else program.by_rows(program.source))[:MOST_ROWS]
    return list(map(_row, rows))


def score_of_a_training_batch(run: Run) -> str | None:
    """Where a held-out score is printed, although the model has read nothing else since its last step."""
    trained = tuple(text for lookups in run.readings.trained if len(text := "".join(map(spelled, lookups))) > 4)
    texts = [(place, "".join(map(spelled, lookups))) for place, lookups in run.readings.scored]
    is_always_so = all(text.startswith(trained) and text.endswith(trained) for _, text in texts)
    return texts[0][0] if texts and is_always_so else None


def alias_of_the_training_data(run: Run) -> str | None:
    """As after `val_texts = train_texts`."""
    named = {path: data for path, data in run.variables.items() if isinstance(data, Sized)}
    training = {id(data) for path, data in named.items() if _fits(path, guesses.TRAINING_DATA)}
    aliases = (path for path, data in named.items() if _fits(path, guesses.HELD_OUT) and id(data) in training)
    return next((path for path in aliases if not isinstance(named[path], str | tuple)), None)


def unseeded_split() -> str | None:
    """In a script that can resume. The checker seeds every run, so only the text shows this."""
    if lines_matching(guesses.SEEDS) or not lines_matching(guesses.RESUMES):
        return None
    shuffles = (place for place in lines_matching(guesses.SHUFFLE) if lines_matching(guesses.FIRST_PART, after=place))
    return next(iter(lines_matching(guesses.RANDOM_SPLIT)), None) or next(shuffles, None)
