"""A stand-in for a language model: it lays the steps of its `forward` out in memory, and has them interpreted."""

import ctypes
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from ..errors import require_ids
from . import interpreter as at
from .loading import address, parallel_for
from .tape import ATTEND, BY_ID, LINEAR, Step, require, steps_of
from .tiles import scratch_for
from .vectors import LANES

interpret = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)(at.interpreter.address)


class Replay:
    """For B rows, in calls of at most `longest` positions; after a text's first call, each brings one.

    With `room`, the positions that its one cache holds, it gives only the last logits, and keeps the weights in tiles.
    """

    def __init__(self, model: Any, B: int, longest: int, room: int = 0) -> None:
        self.model, self.B, self.longest, self.room, self.length = model, B, longest, room, 0
        self.steps = steps = steps_of(model, max(longest, room))
        ids = max(steps[-1].width, model.config.vocab_size)
        require(all(len(step.constants[0]) >= ids for step in steps if step.kind == BY_ID))
        self.kept, self.tiles, threads = list[Tensor](), -(-room // LANES), torch.get_num_threads()
        self.call = call = (ctypes.c_int64 * (at.SELF + 1))(at.WHOLE, threads, B)
        self.results = self._results()
        last = max((place for place, step in enumerate(steps) if step.kind == ATTEND), default=-1)
        numbers = [
            n for place, step in enumerate(steps) for n in self._encoded(step, place, bool(room) and place > last)
        ]
        self.code = (ctypes.c_int64 * len(numbers))(*numbers)
        each = scratch_for(0, max(step.width for step in steps[:-1])) + self.tiles
        call[at.PACKS : at.POOL] = [1, self._vectors(threads * each), each, ctypes.addressof(self.code), len(steps)]
        call[at.POOL :] = [ctypes.cast(parallel_for(), ctypes.c_void_p).value or 0, at.interpreter.address]
        self.step_logits = self.results[-1][:B, None]

    def _results(self) -> list[Tensor]:
        """Each step's. Memory is used again once its last reader has run."""
        last_readers = {source: place for place, step in enumerate(self.steps) for source in step.inputs}
        spare, results, rows = defaultdict[int, list[Tensor]](list), [], self.B * self.longest
        for place, (_, width, inputs, *_) in enumerate(self.steps):
            results.append(spare[width].pop() if spare[width] else torch.empty(rows, width, dtype=torch.float32))
            for source in {source for source in inputs if last_readers[source] == place}:
                spare[self.steps[source].width].append(results[source])
        return results

    def _encoded(self, step: Step, place: int, is_last_only: bool) -> list[int]:
        require(all(x.is_contiguous() for x in step.constants))
        operands = [self.results[source].data_ptr() for source in step.inputs]
        operands += [address(x, x.shape) for x in step.constants]
        M = self.steps[step.inputs[0]].width if step.inputs else 0
        if step.kind in (ATTEND, LINEAR) and self.room:
            tiles = self.B * self.tiles * 2 * M if step.kind == ATTEND else -(-step.width // LANES) * M
            operands.append(self._vectors(tiles))
        head = [step.kind, 1, ctypes.addressof(self.call), step.heads, is_last_only, self.results[place].data_ptr()]
        return [*head, step.width, M, *operands, 0, 0, 0][: at.STEP_SIZE]

    def _vectors(self, count: int) -> int:
        self.kept.append(memory := torch.empty((count + 1) * LANES, dtype=torch.float32))
        return (address(memory, memory.shape) + 4 * LANES - 1) & -4 * LANES

    def __getattr__(self, name: str) -> Any:
        return getattr(self.model, name)

    def new_cache(self) -> list[Replay]:
        """The weights may have changed since the last text."""
        self.length, self.call[at.PACKS] = 0, 1
        return [self]

    def __call__(self, ids: Tensor, cache: object = None, writes: int = 0) -> Tensor:
        """The next call overwrites the logits. `writes` best tokens go behind the ids, a slice of a longer text."""
        (B, T), start = ids.shape, self.length if cache else 0
        if not start:  # later ones come from the logits
            require_ids(ids, self.model.config.vocab_size)
        if ids.dtype is not torch.int64 or ids.stride(1) != 1:
            ids = ids.long().clone(memory_format=torch.contiguous_format)
        self.length += T + max(0, writes - 1) if cache else 0
        require(B == self.B and (1 if start else self.longest) >= T and self.length <= self.room)
        self.call[at.LENGTH : at.PACKS] = [T, start, ids.data_ptr(), ids.stride(0), self.tiles if cache else 0, writes]
        interpret(0, 1, self.call)
        return self.step_logits if T == 1 else self.results[-1][: B * T].view(B, T, -1)[:, -1 if self.room else 0 :]
