"""Records each torch operation of a call, with its line of source and the operations that fed it."""

import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# These move numbers about without combining them.
REARRANGING = {
    *("view", "view_as", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "transpose", "permute", "t", "T"),
    *("mT", "contiguous", "clone", "to", "float", "type_as", "expand", "expand_as", "getitem", "split", "chunk"),
    *("unbind", "dropout"),
}
_TORCH, _PROBE = (f"{Path(file).parent}{os.sep}" for file in (torch.__file__, __file__))


@dataclass(eq=False)
class Operation:
    index: int
    name: str
    location: str | None  # "file:line" of the innermost caller outside torch
    args: tuple = field(repr=False)
    kwargs: dict = field(repr=False)
    outputs: list[Tensor] = field(repr=False)
    values: list[Tensor] = field(repr=False)  # the outputs, copied unless huge: they may later change in place
    parents: list["Operation"] = field(repr=False)
    reads_input: bool  # whether it descends from the ids
    records_gradients: bool = field(default_factory=torch.is_grad_enabled)

    def uses(self, tensor: Tensor) -> bool:
        return any(argument is tensor for argument in tensors_in((self.args, self.kwargs)))

    def ancestors(self, through: Callable[["Operation"], bool]) -> list["Operation"]:
        """Itself and all that fed it by way of operations that satisfy `through`, earliest first."""
        found, stack = {self}, [self]
        while stack:
            fresh = [parent for parent in stack.pop().parents if parent not in found and through(parent)]
            found.update(fresh)
            stack += fresh
        return sorted(found, key=lambda operation: operation.index)


class Recording(TorchFunctionMode):
    """Inside `with Recording(ids) as recording:`, `recording.operations` grows. Fused kernels are one operation."""

    def __init__(self, ids: Tensor, values: bool = True) -> None:
        self.ids, self.keeps_values = ids, values
        self.operations: list[Operation] = []
        self.last_arguments: tuple = ()
        self.makers: dict[int, Operation] = {}

    @property
    def devices(self) -> list[torch.device]:
        """Those that the operations' results are on, and the arguments of the last call, even if it raised."""
        results = [operation.outputs for operation in self.operations]
        return [tensor.device for tensor in tensors_in([results, self.last_arguments])]

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.last_arguments = args
        result = func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        name = (func.__self__.__name__ if name == "__get__" else name).strip("_")
        if outputs := [args[0]] if name == "setitem" else list(tensors_in(result)):
            inputs = list(tensors_in((args, kwargs)))
            parents = [self.makers[id(tensor)] for tensor in inputs if id(tensor) in self.makers]
            reads_input = any(tensor is self.ids for tensor in inputs) or any(p.reads_input for p in parents)
            values = [t.detach().clone() if t.numel() < 1e6 else t.detach() for t in outputs if self.keeps_values]
            location = _caller(sys._getframe(1))
            operation = Operation(
                len(self.operations), name, location, args, kwargs, outputs, values, parents, reads_input
            )
            self.operations.append(operation)
            self.makers |= dict.fromkeys(map(id, outputs), operation)
        return result


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (tuple, list, Mapping)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


def _caller(frame: FrameType | None) -> str | None:
    while frame and (frame.f_code.co_filename.startswith(_TORCH) or _is_a_mode(frame)):
        frame = frame.f_back
    if not frame or frame.f_code.co_filename.startswith(_PROBE):
        return None
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _is_a_mode(frame: FrameType) -> bool:
    return frame.f_code.co_name == "__torch_function__" or frame.f_code.co_filename == f"{_PROBE}modes.py"


def raised_at(error: BaseException) -> str | None:
    step = error.__traceback__
    while step and step.tb_next:
        step = step.tb_next
    return _caller(step.tb_frame) if step else None


def line_of(owner: object, pattern: str) -> str | None:
    """The last line that matches in one of the owner's methods, `__init__` first."""
    for file, first, lines in _methods(owner):
        if hits := [number for number, line in enumerate(lines, first) if re.search(pattern, line)]:
            return f"{file}:{hits[-1]}"
    return None


def names_in_forward(module: torch.nn.Module) -> set[str]:
    """The attributes that its `forward` mentions, or a method that `forward` mentions."""
    names, waiting = {"forward"}, ["forward"]
    while waiting:
        name = waiting.pop()
        for method in filter(inspect.isfunction, (vars(cls).get(name) for cls in type(module).__mro__)):
            waiting += (fresh := set(inspect.unwrap(method).__code__.co_names) - names)
            names |= fresh
    return names


def source_of_class(owner: object) -> str:
    return "".join([type(owner).__doc__ or "", *(line for _, _, lines in _methods(owner) for line in lines)])


def _methods(owner: object) -> Iterator[tuple[str, int, list[str]]]:
    """The file, first line number and lines of each method but torch's. In a notebook, a class has no source."""
    for cls in type(owner).__mro__:
        for _, method in sorted(vars(cls).items(), key=lambda item: item[0] != "__init__"):
            with suppress(OSError, TypeError):  # not a function, or typed at a prompt
                if inspect.isfunction(method) and not (file := inspect.getfile(inspect.unwrap(method))).startswith(
                    _TORCH
                ):
                    lines, first = inspect.getsourcelines(method)
                    yield file, first, lines
