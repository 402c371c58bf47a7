"""Notes each call of a module's method, be it `model(x)`, `model.forward(x)` or `model.encode(x)`."""

import inspect
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from ..operations import Location, Operation, caller, is_torchs, module_in, tensors_in


@dataclass(eq=False)
class Invocation:
    module: nn.Module
    method: str
    arguments: dict[str, Any]  # by name
    extra: tuple  # what `*args` took
    parent: Invocation | None
    location: Location | None  # of the caller
    start: int  # the operations that it ran are those from `start` up to `end`
    end: int = 0
    has_returned: bool = False
    output: Any = None
    runs_layers: bool = False  # unlike a framework's hooks
    is_training: bool = field(init=False)
    records_gradients: bool = field(default_factory=torch.is_grad_enabled)

    def __post_init__(self) -> None:
        self.is_training = self.module.training

    @property
    def inputs(self) -> list[Tensor]:
        return list(tensors_in((self.extra, self.arguments)))

    @property
    def outputs(self) -> list[Tensor]:
        return list(tensors_in(self.output))

    def ran(self, operation: Operation) -> bool:
        return self.start <= operation.index < self.end

    @classmethod
    def of(cls, frame: FrameType, parent: Invocation | None, start: int) -> Invocation | None:
        """None unless the frame is that of a module's method that is given a tensor."""
        code = frame.f_code
        if code.co_name.startswith("__") or code.co_flags & inspect.CO_GENERATOR:
            return None
        module = module_in(frame) if code.co_name == "forward" or not is_torchs(frame) else None
        if module is None or not hasattr(type(module), code.co_name):
            return None
        names, rest, keywords, values = inspect.getargvalues(frame)
        arguments = {name: values[name] for name in names[1:]} | values.get(keywords or "", {})
        extra = tuple(values.get(rest or "", ()))
        found = cls(module, code.co_name, arguments, extra, parent, caller(frame.f_back), start)
        return found if parent or found.inputs else None
