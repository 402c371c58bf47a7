"""Watches one call as a debugger would, and notes every tensor that a line names or a module returns."""

import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

from torch import Tensor, nn

from .axes import Axis, unify
from .flow import Flow, dense_tensors_in, is_dense, storage, unfused

Shape = tuple[int, ...]
_LIBRARIES = {"torch", *sys.stdlib_module_names}
_OURS = ("minillm.probe.", "minillm.errors", *(f"minillm.tracer.{name}" for name in ("frames", "flow", "axes")))


@dataclass(eq=False)
class Entry:
    kind: str  # "input", "weight", "variable", or a module's "output"
    name: str
    tensor: Tensor
    axes: list[Axis]
    module: str = ""  # the path of the module whose code was running
    code: CodeType | None = None  # none for the inputs, the weights and what the model returns
    line: int = 0

    @property
    def site(self) -> tuple[str, CodeType | None, int]:
        """The same for each turn of a loop."""
        return self.name.partition("#")[0], self.code, self.line


class Watcher:
    def __init__(self, model: nn.Module, inputs: dict[str, Tensor]) -> None:
        self.paths = {id(module): path for path, module in model.named_modules()}
        self.flow = Flow(list(inputs.values()), self._copy_before_write)
        self.entries: list[Entry] = []
        self.calls: dict[str, tuple[list[Shape], list[Shape]]] = {}  # what each module first took and gave
        self.recurrent: list[tuple[Axis, Axis, list[Axis]]] = []  # each layer's time, hidden and layers axes
        self._uses = Counter[str]()
        self._sharing = defaultdict[int, list[Entry]](list)
        self.inputs = [self._note("input", name, tensor) for name, tensor in inputs.items()]
        for name, weight in model.named_parameters(remove_duplicate=False):
            self._note("weight", name, weight)

    @contextmanager
    def watching(self) -> Iterator[None]:
        previous = sys.gettrace()  # a debugger's, or coverage's
        with unfused(), self.flow:
            sys.settrace(self._on_call)
            try:
                yield
            finally:
                sys.settrace(previous)

    def _on_call(self, frame: FrameType, event: str, _: Any) -> Callable | None:
        if frame.f_code is nn.Module.__call__.__code__:
            return self._watch_module(frame) if id(frame.f_locals["self"]) in self.paths else None
        home = frame.f_globals.get("__name__") or ""
        if home.startswith(_OURS) or home.partition(".")[0] in _LIBRARIES:
            return None
        is_plumbing = frame.f_code.co_name.startswith(("<", "__"))  # a comprehension, or the likes of __setattr__
        return None if is_plumbing else self._watch_lines(frame)

    def _watch_lines(self, frame: FrameType) -> Callable:
        seen, line = dict(frame.f_locals), frame.f_lineno

        def after_line(frame: FrameType, event: str, _: Any) -> Callable:
            nonlocal line
            for name, value in frame.f_locals.items():
                if is_dense(value) and value is not seen.get(name) and name != "_":
                    seen[name] = value
                    path = f"{self.flow.module}.{name}".lstrip(".")
                    self._note("variable", path, value, frame.f_code, line)
            line = frame.f_lineno
            return after_line

        return after_line

    def _watch_module(self, frame: FrameType) -> Callable:
        module, given = frame.f_locals["self"], dense_tensors_in([frame.f_locals["args"], frame.f_locals["kwargs"]])
        path, outer, caller = self.paths[id(module)], self.flow.module, frame
        while caller.f_back and (caller is frame or caller.f_code.co_name == "__call__"):
            caller = caller.f_back
        place = (caller.f_code, caller.f_lineno) if path else (None, 0)
        self.flow.module = path

        def on_return(frame: FrameType, event: str, result: Any) -> Callable:
            if event == "return":
                self.flow.module, outputs = outer, dense_tensors_in(result)
                self.calls.setdefault(path, ([tuple(t.shape) for t in given], [tuple(t.shape) for t in outputs]))
                for index, tensor in enumerate(outputs):
                    name = (path or "return") + (f"[{index}]" if len(outputs) > 1 else "")
                    self._note("output", name, tensor, *place)
                if isinstance(module, nn.RNNBase) and outputs and given[0].dim() == 3:
                    self._note_recurrent(module, given[0], *outputs)
            return on_return

        return on_return

    def _note_recurrent(self, layer: nn.RNNBase, given: Tensor, output: Tensor, *states: Tensor) -> None:
        """Inside the layer, time and depth are loops, which no operation shows as axes."""
        axes = self.flow.axes
        unify(axes(given)[:2], axes(output)[:2])
        layers = [] if layer.bidirectional else [axes(state)[0] for state in states]
        self.recurrent.append((axes(given)[layer.batch_first], axes(states[-1])[-1], layers))

    def _note(self, kind: str, name: str, tensor: Tensor, code: CodeType | None = None, line: int = 0) -> Entry:
        """Gives the tensor a name of its own: x, then x#2. But `rope = self.rope(x)` is one entry, not two."""
        if self.entries and (last := self.entries[-1]).tensor is tensor and last.site == (name, code, line):
            return last
        self._uses[name] += 1
        numbered = f"{name}#{self._uses[name]}" if self._uses[name] > 1 else name
        entry = Entry(kind, numbered, tensor, self.flow.axes(tensor), self.flow.module, code, line)
        self.entries.append(entry)
        self._sharing[storage(tensor)].append(entry)
        return entry

    def _copy_before_write(self, tensor: Tensor) -> None:
        """An entry keeps the values that it had when it was named. Copying them all would double the memory."""
        for entry in self._sharing.pop(storage(tensor), ()):
            entry.tensor = entry.tensor.clone()
