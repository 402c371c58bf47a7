"""Works out how a language model is called, by calling it.

Axes: B batch, T length, V vocabulary.
"""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError
from . import guesses
from .adapter import Adapter
from .calls import Call, outputs_of
from .crash import Crash, Refusal
from .leak import difference
from .lengths import declared_lengths
from .operations import Recording, source_of_class
from .rig import Rig

# An axis named "BT" is the two flattened. Layouts with no T hold the last position only.
LAYOUTS = [("B", "T", "V"), ("T", "B", "V"), ("B", "V", "T"), ("BT", "V"), ("TB", "V")]
LAYOUTS += [("B", "1", "V"), ("1", "B", "V"), ("B", "V")]


class Uncallable(InputError):
    """No way of calling the model gave logits."""


@dataclass(frozen=True)
class Convention:
    call: Call
    layout: tuple[str, ...]
    classes: int  # V
    rows: int  # a batch size and a length that the model is known to take
    length: int

    @property
    def last_only(self) -> bool:
        return "T" not in "".join(self.layout)

    def logits(self, ids: Tensor) -> Tensor:
        """(B, T) ids -> (B, T, V), or (B, 1, V) if the model gives the last position only."""
        return self.read(self.call(ids), *ids.shape)

    def read(self, output: Any, B: int, T: int) -> Tensor:
        sizes = {"B": B, "T": T, "V": self.classes, "1": 1}
        shape = tuple(math.prod(sizes[letter] for letter in axis) for axis in self.layout)
        found = [tensor for tensor in outputs_of(output) if tensor.shape == shape]
        if not found:
            raise Crash(Refusal(f"the output holds no logits of shape {shape}"))
        order = "".join(self.layout).replace("1", "")
        unflattened = found[0].reshape([sizes[letter] for letter in order])
        return unflattened.permute([order.index(axis) for axis in "BTV" if axis in order]).reshape(B, -1, self.classes)

    def __str__(self) -> str:
        shape = ", ".join("*".join(axis) for axis in self.layout)
        return f"{self.call} gives ({shape})" + (", the last position only" if self.last_only else "")


def _some_source(model: nn.Module, length: int = 7) -> tuple[int, ...]:
    """Ids that every table has, away from the ends, where the special tokens are."""
    size = min((len(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)), default=2)
    return tuple((size // 2 + place % 3) % size for place in range(length))


def infer(rig: Rig, adapter: Adapter) -> Convention:
    """A script's `forward` may name a device, and count on the model being moved there later. So that is tried too."""
    call, length = _call_of(adapter), adapter.context
    is_adapted = adapter.logits is not None or adapter.seq2seq is not None
    sequence_first = bool(adapter.sequence_first) if is_adapted else adapter.sequence_first  # a function takes (B, T)
    lengths = [length] if length else [5, *declared_lengths(rig.model), 8, 16, 32, 64, 128, 256, *range(4, 64), 3, 2]
    try:
        with rig.holding():
            return _infer(rig, call, sequence_first, lengths)
    except Uncallable:
        if not (device := _other_device(rig, call, lengths[:8])):
            raise
    rig.move_to(device)
    with rig.holding():
        return _infer(rig, call, sequence_first, lengths)


def _call_of(adapter: Adapter) -> Call:
    if adapter.seq2seq is None:
        return Call(adapter.model, adapter.model if adapter.logits is None else adapter.logits)
    given = None if adapter.source is None else tuple(torch.as_tensor(adapter.source).flatten().tolist())
    return Call(adapter.model, adapter.seq2seq, source=given or _some_source(adapter.model))


def _other_device(rig: Rig, call: Call, lengths: list[int]) -> torch.device | None:
    devices = []
    with rig.holding():
        for T in lengths:
            ids = some_ids(3, T, rig.device)
            with rig.call(), Recording(ids, values=False) as recording, suppress(Crash):
                call(ids)
            devices += recording.devices
    return next((device for device in devices if device.type not in ("cpu", "meta")), None)


def _infer(rig: Rig, call: Call, sequence_first: bool | None, lengths: list[int]) -> Convention:
    """Try batch sizes and lengths until one fits."""
    rig.set(shaken=True)
    orders = [False, True] if sequence_first is None else [sequence_first]
    if call.targets and not call.source and (length := _length_at_which_it_reads_its_targets(rig, call, lengths)):
        source = _some_source(rig.model, 7 if length == lengths[0] else length)  # it may take one length only
        call = replace(call, needs_targets=True, source=source)
    elif not call.source and _may_be_a_decoder(call):
        call = replace(call, source=_some_source(rig.model))
    if call.source and any(_skips_the_last(rig, replace(call, sequence_first=order)) for order in orders):
        call = replace(call, skips_the_last=True)
    errors: list[Crash] = []
    shapes = [(B + 1 if B == T else B, T) for T in dict.fromkeys(lengths) for B in (3, 1)]
    for B, T in [*shapes, (lengths[0], lengths[0])]:  # with its axes confused, a model may take only square inputs
        calls = [replace(call, sequence_first=order) for order in orders]
        readings = [reading for each in calls for reading in _readings(rig, each, B, T, errors)]
        if not any(not reading.last_only for reading in readings) and call.targets and not call.source:
            calls = [replace(each, needs_targets=True) for each in calls]  # targets may unlock the other positions
            unlocked = [reading for each in calls for reading in _readings(rig, each, B, T, errors)]
            readings = [reading for reading in unlocked if not reading.last_only] or readings or unlocked
        if chosen := _choose(rig, readings, forced=sequence_first is not None):
            return chosen
    crash = errors[0] if errors else Crash(ValueError("its rows are not independent in any layout"))
    raise Uncallable(f"{call} raised {crash}" + (f" at {crash.location}" if crash.location else ""))


def _skips_the_last(rig: Rig, call: Call) -> bool:
    """Whether a target of T tokens gets T - 1 predictions."""
    with suppress(Crash), rig.call():
        outputs = {T: outputs_of(call(some_ids(3, T, rig.device)))[:1] for T in (5, 6)}
        return all(found and sorted(found[0].shape[:-1]) == [3, T - 1] for T, found in outputs.items())
    return False


def _may_be_a_decoder(call: Call) -> bool:
    """Its second argument is required, and is named like nothing else."""
    is_second = bool(call.extras) and call.unknown == [call.extras[0].name] and "mask" not in call.unknown[0]
    return is_second or guesses.DECODER_INPUT in call.signature.parameters


def _length_at_which_it_reads_its_targets(rig: Rig, call: Call, lengths: list[int]) -> int | None:
    """`forward(source, target)` looks like `forward(ids, targets)`, but there the target moves more than a loss."""
    for rows, length in [*((3, length) for length in lengths), (lengths[0], lengths[0])]:
        ids, runs = some_ids(rows, length, rig.device), []
        with suppress(Crash):
            for targets in (torch.ones_like(ids), torch.ones_like(ids), torch.zeros_like(ids)):
                with rig.call():
                    runs.append([output for output in outputs_of(call(ids, targets)) if output.numel() > ids.numel()])
            reads = any(
                first.shape == other.shape and first.equal(again) and difference(first, other, guesses.CLEARLY)
                for first, again, other in zip(*runs, strict=False)
            )
            return length if reads else None
    return None


def some_ids(B: int, T: int, device: torch.device) -> Tensor:
    """Ones, with a zero here and there: the only ids that every vocabulary has."""
    return (torch.arange(B * T, device=device).view(B, T) % T != 3).long()


def _readings(rig: Rig, call: Call, B: int, T: int, errors: list[Crash]) -> Iterator[Convention]:
    """The conventions that fit the shape of what the model returns."""
    ids = some_ids(B, T, rig.device)
    try:
        with rig.call(), Recording(ids, values=False) as recording:
            outputs = outputs_of(call(ids))
    except Crash as crash:
        errors.append(crash)
        return
    found = []
    for tensor, layout in product(outputs, LAYOUTS):
        sizes = [math.prod({"B": B, "T": T}.get(letter, 1) for letter in axis) for axis in layout]
        if tensor.dim() == len(layout) and (V := tensor.size(layout.index("V"))) > 1:
            sizes[layout.index("V")] = V
            found += [Convention(call, layout, V, B, T)] if list(tensor.shape) == sizes else []
    vocabulary = len(table) if (table := token_table(recording)) is not None else None
    found = [reading for reading in found if reading.classes == vocabulary or _holds_when_shorter(rig, reading)]
    if any(tensor.dim() == 3 and tensor.size(-1) == vocabulary for tensor in outputs):  # of a fixed length, perhaps
        found = [reading for reading in found if reading.classes == vocabulary or not reading.last_only]
    if not found:
        errors.append(Crash(ValueError(f"for ids of shape {(B, T)} it returns {[tuple(t.shape) for t in outputs]}")))
        return
    # Beside hidden states, the logits are the tensor whose width is nearest the vocabulary's.
    best = min(found, key=lambda reading: (abs(reading.classes - (vocabulary or reading.classes)), reading.last_only))
    yield from (r for r in found if (r.classes, r.last_only) == (best.classes, best.last_only))


def _holds_when_shorter(rig: Rig, reading: Convention) -> bool:
    """An axis may have the size T by chance: four steps over 16 tokens are not 16 steps over four."""
    B, T = reading.rows, reading.length - 1
    try:
        with rig.call():
            output = reading.call(some_ids(B, T, rig.device))
    except Crash:
        return True
    with suppress(Crash):
        return reading.read(output, B, T) is not None
    return T < 2


def token_table(recording: Recording) -> Tensor | None:
    """The matrix in which the ids are looked up."""
    for operation in recording.operations:
        if operation.reads_input and operation.name == "embedding":
            return operation.args[1]
        if operation.reads_input and operation.name == "getitem" and isinstance(operation.args[0], nn.Parameter):
            return operation.args[0]
    return None


def _choose(rig: Rig, readings: list[Convention], forced: bool) -> Convention | None:
    """Shapes cannot tell (B, T) from (T, B). The reading under which a change stays in its own row can."""
    if not readings:
        return None
    stray = {reading: _stray(rig, reading) for reading in readings}
    best = next(reading for reading in readings if stray[reading] <= max(1e-5, 30 * min(stray.values())))
    if forced or not best.call.sequence_first:
        return best
    batch_first = next((reading for reading in readings if not reading.call.sequence_first), None)
    if batch_first and _positions_run_along_the_batch(rig, best):
        return batch_first
    return best if stray[best] < guesses.STRAYS and best.rows > 1 else batch_first


def _stray(rig: Rig, reading: Convention) -> float:
    """How far changing a token of row 0 moves the other rows, as a share of how far it moves anything."""
    ids = torch.ones(reading.rows, reading.length, dtype=torch.long, device=rig.device)
    changed = ids.clone()
    changed[0, 1::2] = changed[0, -1] = 0
    moved = (_logits(rig, reading, ids) - _logits(rig, reading, changed)).abs().nan_to_num(0, 0).amax((1, 2))
    return float(moved[1:].max() / moved.max()) if len(moved) > 1 and moved.any() else 0.0


def _positions_run_along_the_batch(rig: Rig, reading: Convention) -> bool:
    """A layer that lacks batch_first=True acts sequence-first, but a table of positions gives the intention away."""
    logits = _logits(rig, reading, torch.ones(reading.rows, reading.length, dtype=torch.long, device=rig.device))
    return bool((logits - logits[:1]).abs().max() > guesses.STRAYS * logits.std())


def is_written_batch_first(model: nn.Module) -> bool:
    """Whether the names and comments in its source speak of (B, T), and never of (T, B)."""
    source = source_of_class(model).lower()
    batch, time = guesses.BATCH_AXIS, guesses.TIME_AXIS

    def names(first: str, second: str) -> bool:
        size = r" *= *\w+\.(size\(|shape\[)"
        return bool(re.search(rf"{first}, *{second}\b|{first}{size}0|{second}{size}1", source))

    return names(batch, time) and not names(time, batch)


def _logits(rig: Rig, reading: Convention, ids: Tensor) -> Tensor:
    try:
        with rig.call():
            return reading.logits(ids).float()
    except Crash as crash:
        raise Uncallable(f"{reading.call} raised {crash} on some ids, though not on others") from crash
