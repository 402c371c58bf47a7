"""Repeats a script's calls on other ids. Masks, states and sizes are cut to fit the new batch."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import guesses
from ..crash import Refusal
from ..operations import repeated_at, tensors_in, with_tensors
from .alignment import as_ids, trailing_runs
from .invocations import Invocation
from .program import Program, Unit, ids_in, is_among


@dataclass
class Replay:
    program: Program
    pads_too: bool = False  # whether to use the positions that the recorded row's masks take for padding

    def __call__(self, ids: Tensor, sources: Tensor | None = None) -> Any:
        program, (B, T) = self.program, ids.shape
        if B > 1 and program.shape[0] == 1:
            raise Refusal("the script trains on one row at a time")
        return self._step_by_step(ids) if len(program.ends) > 1 else self._at_once(ids, sources, B, T)

    def _at_once(self, ids: Tensor, sources: Tensor | None, B: int, T: int) -> Any:
        program, given = self.program, [(self.program.slots[0], ids)]
        if sources is not None and program.source is not None:
            if sources.size(1) != program.by_rows(program.source).size(1):
                raise Refusal("the script's masks fit only a source of the recorded length")
            given.append((program.source, sources[:, :T] if self.crops_the_source else sources))
        values = {id(slot): _like(slot, new.T if program.is_time_first else new) for slot, new in given}
        output = [self._run(unit, values, B, T) for unit in program.leading_to(1)][-1]
        return self._without_a_start(output)

    def _without_a_start(self, output: Any) -> Any:
        """A decoder may put a row for its start token before the logits of its steps."""
        program, length = self.program, self.program.shape[1]
        shape = program.ends[0].outputs[0].shape[:-1]
        if not (isinstance(output, Tensor) and len(program.batch.scoring.heads) == length and length + 1 in shape):
            return output
        axis = shape.index(length + 1)
        return output if length in shape else output.narrow(axis, 1, output.size(axis) - 1)

    def _step_by_step(self, ids: Tensor) -> Tensor:
        program, (B, T), values = self.program, ids.shape, dict[int, Tensor]()
        self._require_room(T)
        for slot, column in zip(program.slots, ids.T, strict=False):
            values[id(slot)] = _like(slot, column.view(self._resized(ids_in(slot), B, program.shape[1]).shape))
        for unit in program.leading_to(T):
            self._run(unit, values, B, program.shape[1])
        classes = program.batch.scoring.classes
        logits = (next(x for x in end.outputs if x.size(-1) == classes) for end in program.ends[:T])
        return torch.stack([values[id(x)].reshape(B, -1) for x in logits], dim=1)

    def _run(self, unit: Unit, values: dict[int, Tensor], B: int, T: int) -> Any:
        """`values` holds the new tensor for each recorded one."""
        rows, length = self.program.shape
        sizes = {rows * length: B * T, length: T, rows: B}

        def current(x: Tensor) -> Tensor:
            if id(x) not in values:
                with torch._C.DisableTorchFunction():  # a recording would take the positions that we cut for ids
                    values[id(x)] = x if isinstance(x, torch.nn.Parameter) else self._resized(x, B, T).detach()
            return values[id(x)]

        if isinstance(unit, Invocation):
            function = unit.module if unit.method == "forward" else getattr(unit.module, unit.method)
            args, kwargs = ((*unit.arguments.values(), *unit.extra), {}) if unit.extra else ((), unit.arguments)
        else:
            function, args, kwargs = partial(repeated_at, unit.location, unit.function), unit.args, unit.kwargs
            kwargs = kwargs | {"training": False} if "dropout" in unit.name else kwargs  # no eval() could reach it
            args, sizes = _reshaped(args, sizes) if unit.name in ("view", "reshape") else args, {}

        def new(argument: Any) -> Any:
            is_a_size = type(argument) is int and argument > 1
            return sizes.get(argument, argument) if is_a_size else with_tensors(argument, current)

        result = function(*map(new, args), **{name: new(argument) for name, argument in kwargs.items()})
        values |= dict(zip(map(id, unit.outputs), tensors_in(result), strict=False))
        return result

    def _resized(self, x: Tensor, B: int, T: int) -> Tensor:
        """Every new row gets what the recorded row had, up to the new length."""
        program, axes = self.program, list(x.shape)
        length = program.shape[1]
        if (axis := self._batch_axis(x)) is not None:
            x, axes[axis] = x.index_select(axis, torch.full((B,), program.row, device=x.device)), 0
        is_a_state = x.is_floating_point() and x.dim() == 3 and length not in axes[:2] and not x.isinf().any()
        for axis in (axis for axis, size in enumerate(axes) if size == length and not is_a_state):
            self._require_room(T)
            x = x.narrow(axis, 0, T)
        are_lengths = axes == [0] and not x.is_floating_point() and (program.source is None or self.crops_the_source)
        return torch.full_like(x, T) if are_lengths and len(program.ends) == 1 else x.clone()

    def _batch_axis(self, x: Tensor) -> int | None:
        (rows, length), axes = self.program.shape, list(x.shape)
        is_square_mask = x.dim() == 2 and axes[0] == axes[1] and as_ids(x) is None and is_among(x, self._causal_masks)
        if rows not in axes or is_square_mask or axes == [1]:
            return None
        is_a_state = x.dim() == 3 and axes[1] == rows != length  # (L, B, H)
        return 1 if is_a_state or (self.program.is_time_first and axes[:2] == [rows, rows]) else axes.index(rows)

    @cached_property
    def _causal_masks(self) -> list[Tensor]:
        """Only their names tell them from masks of padding, in a batch that is as wide as it is long."""
        arguments = (item for each in self.program.batch.invocations for item in each.arguments.items())
        return [x for name, x in arguments if isinstance(x, Tensor) and guesses.CAUSAL_MASK.fullmatch(name)]

    @cached_property
    def crops_the_source(self) -> bool:
        """If it is as long as the ids, its masks cannot be told from theirs."""
        program, length = self.program, self.program.shape[1]
        if program.source is None or program.by_rows(program.source).size(1) != length:
            return False
        given = (x for unit in program.leading_to(len(program.ends)) for x in unit.inputs if not x.requires_grad)
        return any(length in x.shape and not is_among(x, [program.source, *program.slots]) for x in given)

    def _require_room(self, T: int) -> None:
        program, room = self.program, self.program.shape[1]
        if len(program.ends) == 1 and not self.pads_too:
            room -= int(trailing_runs(program.by_rows(program.slots[0]))[program.row].sum())
        if room < T:
            raise Refusal(f"the script's own row has {room} positions")


def _reshaped(args: tuple, sizes: dict[int, int]) -> tuple:
    """Each size stands once, and not last: in view(B, T, H, D), H may happen to equal B, and D to equal B * T."""
    *leading, last = args
    return *(sizes.pop(each, each) if type(each) is int and each > 1 else each for each in leading), last


def _like(slot: Tensor, ids: Tensor) -> Tensor:
    ids = ids.flatten() if ids_in(slot).dim() == 1 else ids
    return F.one_hot(ids, slot.size(-1)).to(slot.dtype) if slot.is_floating_point() else ids.to(slot.dtype).contiguous()
