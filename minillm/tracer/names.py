"""Names the axes of a watched call by the part that each played in it.

Axes: B batch, T length (S and T if there are two), V vocabulary, E embedding width, H heads or a recurrent layer's
hidden width, K key and value heads, D head width, L recurrent layers.
"""

from collections import defaultdict

import torch
from torch import Tensor

from .axes import Atoms, Axis, Names, atoms, unify
from .frames import Entry, Shape, Watcher


def name_axes(run: Watcher) -> Names:
    names, flow = Names(), run.flow
    _name_inputs(run, names)
    batch = next((atoms(key) for key, letter in names.letters.items() if letter == "B"), ())
    of_inputs = {atom for key in names.letters for atom in key}
    for _, (rows, columns) in flow.lookups:
        names.give([rows], "V", "vocabulary")
        names.give([columns], "E", "embedding width")
    for _, hidden, layers in run.recurrent:
        names.give([hidden], "H", "hidden width")
        for axis in layers:
            names.give([axis], "L", "layers")
    shared: list[list[Axis]] = []  # the factors of the heads
    for softmax in flow.attention:
        leading = atoms(flow.axes(softmax.weights)[:-2])
        if set(batch) <= set(leading) and (heads := [atom for atom in leading if atom not in of_inputs]):
            names.give(heads, "H", "heads")
            shared += [[atom] for atom in heads if len(heads) > 1 and [atom] not in shared]
        for axis in softmax.head_widths:
            if not names.factors(axis):
                names.give([axis], "D", "head width")
    # If keys are repeated for groups of heads, some tensor has one factor of the heads, and the width of one, alone.
    for entry in run.entries:
        own = atoms(entry.axes)
        if len(factors := [factor for factor in shared if factor[0] in own]) == 1 and len(own) > 2:
            names.give(factors[0], "K", "key and value heads")
    for axis, pieces in flow.joins:
        names.give_sum(axis, pieces)
    # An untied output layer never meets the table. It is as wide as the vocabulary, and it comes last.
    for entry in run.entries:
        last = entry.axes[-1] if entry.kind == "output" and not entry.code and entry.axes else None
        if last and not names.factors(last) and last.size in (rows.size for _, (rows, _) in flow.lookups):
            names.give([last], "V", "vocabulary")
    return names


def _name_inputs(run: Watcher, names: Names) -> None:
    """Ids are (B, T), unless attention or recurrence runs down their first axis. Features need that to have a T."""
    flow = run.flow
    times = [flow.axes(softmax.weights)[-1] for softmax in flow.attention] + [time for time, _, _ in run.recurrent]
    along = {atoms([time]) for time in times if time.size > 1}
    batches, lengths = list[Axis](), dict[Atoms, tuple[Axis, str]]()
    for entry, given in zip(run.inputs, flow.inputs, strict=True):
        if given.dim() < 2:
            continue
        batch, length = entry.axes[1::-1] if atoms(entry.axes[:1]) in along else entry.axes[:2]
        is_first, is_looked_up = entry is run.inputs[0], any(given is ids for ids, _ in flow.lookups)
        is_ids = given.dim() == 2 and (is_looked_up or (is_first and not given.is_floating_point()))
        is_sequence = is_ids or (given.dim() == 3 and atoms([length]) in along)
        if is_sequence:
            lengths.setdefault(atoms([length]) or (length,), (length, entry.name))
        if is_sequence or is_first:
            batches.append(batch)
    for batch in batches:
        if batch.size == batches[0].size:
            unify([batch], batches[:1])
            names.give([batch], "B", "batch")
    for index, (length, owner) in enumerate(lengths.values()):
        letter = "S" if index == 0 and len(lengths) > 1 else "T"
        names.give([length], letter, f"length of {owner}" if len(lengths) > 1 else "length")


def other_sizes(names: Names, letters: str) -> dict[str, int]:
    """Small primes for the axes with these initials. Each moves by a different amount, or T - 1 could pass for B."""
    sizes: dict[str, int] = {}
    shifts = {0}
    for letter in sorted((letter for letter in names.legend if letter[0] in letters), reverse=True):
        size = names.legend[letter][1]
        for prime in (2, 3, 5, 7, 11, 13, 17, 19):
            if prime not in sizes.values() and prime - size not in shifts:
                sizes[letter] = prime
                shifts.add(prime - size)
                break
    return sizes


def resized(run: Watcher, names: Names, sizes: dict[str, int]) -> dict[str, Tensor]:
    """The run's inputs, cut or repeated to new sizes. One whose axes were lost is taken to be like its neighbour."""
    inputs, like = {}, dict[Shape, list[str]]()
    for entry in run.inputs:
        tensor, letters = entry.tensor, ["*".join(names.factors(axis)) for axis in entry.axes]
        twin = like.get(tensor.shape, letters)
        like[tensor.shape] = letters = [own or other for own, other in zip(letters, twin, strict=True)]
        for dim, letter in enumerate(letters):
            if letter in sizes:
                tensor = tensor.index_select(dim, torch.arange(sizes[letter], device=tensor.device) % tensor.size(dim))
        inputs[entry.name] = tensor.clone()
    return inputs


def counterparts(entries: list[Entry], others: list[Entry]) -> dict[str, Shape]:
    """Each entry's shape in another run, where that is certain. A loop over time turns a different number of times."""
    sites = defaultdict[tuple, tuple[list[Entry], list[Shape]]](lambda: ([], []))
    for entry in entries:
        sites[entry.site][0].append(entry)
    for other in others:
        sites[other.site][1].append(tuple(other.tensor.shape))
    found: dict[str, Shape] = {}
    for here, shapes in sites.values():
        if len({entry.tensor.shape for entry in here}) == len(set(shapes)) == 1:
            shapes = shapes[:1] * len(here)
        if len(here) == len(shapes):
            found |= {e.name: shape for e, shape in zip(here, shapes, strict=True) if len(shape) == len(e.axes)}
    return found
