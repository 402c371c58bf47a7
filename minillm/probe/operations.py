"""Records each torch operation of a call, with its line of source and the operations that fed it."""

import dis
import inspect
import linecache
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType, TracebackType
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
_BYSTANDERS = {
    os.path.join(_PROBE, *f"{path}.py".split("/"))
    for path in ("modes", "script/hurry", "script/watcher", "script/aftermath")
}


class Location(str):
    """ "file:line", and the module that was running there."""

    module: torch.nn.Module | None = None


@dataclass(eq=False)
class Operation:
    index: int
    name: str
    function: Callable = field(repr=False)
    location: Location | None  # of the innermost caller outside torch
    args: tuple = field(repr=False)
    kwargs: dict = field(repr=False)
    outputs: list[Tensor] = field(repr=False)
    values: list[Tensor] = field(repr=False)  # the outputs, copied unless huge: they may later change in place
    parents: list[Operation] = field(repr=False)
    reads_input: bool  # whether it descends from the ids
    records_gradients: bool = field(default_factory=torch.is_grad_enabled)

    @property
    def module(self) -> torch.nn.Module | None:
        return self.location.module if self.location else None

    @property
    def inputs(self) -> list[Tensor]:
        return list(tensors_in((self.args, self.kwargs)))

    @property
    def reads_no_numbers(self) -> bool:
        """It takes only a type or a shape from its argument."""
        return self.name.endswith("_like") or self.name.partition("_")[0] == "new"

    def again(self, change: Callable[[Tensor], Tensor]) -> Any:
        """Its result when each tensor among its arguments is changed."""
        return self.function(*with_tensors(self.args, change), **with_tensors(self.kwargs, change))

    def uses(self, tensor: Tensor) -> bool:
        return any(argument is tensor for argument in self.inputs)

    def ancestors(self, through: Callable[[Operation], bool]) -> list[Operation]:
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
            location = caller(sys._getframe(1))
            operation = Operation(
                len(self.operations), name, func, location, args, kwargs, outputs, values, parents, reads_input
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


def base_of(x: Tensor) -> Tensor:
    """The tensor that it is a view of, or else itself."""
    return x if x._base is None else x._base


def with_tensors(value: Any, change: Callable[[Tensor], Any]) -> Any:
    """The same nested tuples, lists and dicts, with each tensor changed."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, Mapping) and any(True for _ in tensors_in(value)):
        return {key: with_tensors(item, change) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(with_tensors(item, change) for item in value)
    return value


def users_frame(frame: FrameType | None) -> FrameType | None:
    while frame and (is_torchs(frame) or _only_passes_it_on(frame)):
        frame = frame.f_back
    return frame


def caller(frame: FrameType | None) -> Location | None:
    frame = users_frame(frame)
    if not frame:
        return None
    if frame.f_code.co_filename.startswith(_PROBE):
        return frame.f_locals["location"] if frame.f_code is repeated_at.__code__ else None
    location = Location(f"{frame.f_code.co_filename}:{frame.f_lineno}")
    while frame and location.module is None and not frame.f_code.co_filename.startswith(_PROBE):
        location.module = module_in(frame)
        frame = frame.f_back
    return location


def repeated_at(location: Location | None, function: Callable, /, *args: Any, **kwargs: Any) -> Any:
    """An operation of the user's that we run again keeps its line."""
    return function(*args, **kwargs)


def module_in(frame: FrameType) -> torch.nn.Module | None:
    """The module whose method this is."""
    code = frame.f_code
    is_a_method = code.co_argcount and (code.co_varnames[0] == "self" or code.co_name == "forward")
    own = frame.f_locals.get(code.co_varnames[0]) if is_a_method else None
    return own if isinstance(own, torch.nn.Module) else None


def is_torchs(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_TORCH)


def _only_passes_it_on(frame: FrameType) -> bool:
    is_a_mode = frame.f_code.co_name == "__torch_function__" or frame.f_code.co_filename in _BYSTANDERS
    return is_a_mode or f"{os.sep}einops{os.sep}" in frame.f_code.co_filename


def innermost(error: BaseException) -> TracebackType | None:
    step = error.__traceback__
    while step and step.tb_next:
        step = step.tb_next
    return step


def raised_at(error: BaseException) -> Location | None:
    return caller(step.tb_frame) if (step := innermost(error)) else None


def is_raised_on_purpose(error: BaseException) -> bool:
    """Whether a `raise` or an `assert` outside torch made it."""
    if not (step := innermost(error)) or step.tb_frame.f_code.co_filename.startswith((_TORCH, _PROBE)):
        return False
    return dis.opname[step.tb_frame.f_code.co_code[step.tb_lasti]] == "RAISE_VARARGS"


def first_line_of(function: Callable) -> str | None:
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None:
        return None
    lines = enumerate(linecache.getlines(code.co_filename)[code.co_firstlineno - 1 :], code.co_firstlineno)
    return (
        f"{code.co_filename}:{next((n for n, line in lines if not line.lstrip().startswith('@')), code.co_firstlineno)}"
    )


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
