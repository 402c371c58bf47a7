"""The reader's pieces, and a record of how the claims call them."""

import inspect
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, get_origin

import torch
from torch import Tensor, nn

from minillm.probe.operations import innermost, is_raised_on_purpose

from .. import parts
from . import exercises

SHEET = {name: piece for name, piece in vars(exercises).items() if name in vars(parts) and not name.startswith("_")}
OURS = {name: getattr(parts, name) for name in SHEET}


@dataclass
class Call:
    """The arguments are copies, from before the call. A class is first built, with `sizes`, and then called."""

    sizes: tuple = ()
    module: nn.Module | None = None
    arguments: tuple = ()
    planted: Any = None
    is_exact: bool = False  # the weights are planted, and dropout should be off
    result: Any = None

    @property
    def size(self):
        tensors = [x.numel() for x in self.arguments if isinstance(x, Tensor)]
        lengths = [len(x) if isinstance(x, str) else x for x in self.arguments if isinstance(x, int | str)]
        return sum(tensors + lengths + list(self.sizes))


class Watched:
    """Stands in `parts` for one of the reader's pieces. It holds each to its signature, and keeps the last call."""

    def __init__(self, name, piece):
        self.name, self.piece, self.last = name, piece, None
        self.is_class = inspect.isclass(SHEET[name])
        signature = inspect.signature(SHEET[name].forward if self.is_class else SHEET[name])
        self.returns = get_origin(signature.return_annotation) or signature.return_annotation
        self.names = [name for name in signature.parameters if name != "self"]

    def __call__(self, *arguments):
        if not self.is_class:
            self._begin(Call(), arguments)
            return self._end(arguments, self.piece(*arguments))
        self.last = Call(arguments)
        module = self.piece(*arguments)
        assert isinstance(module, nn.Module), f"saw {_kind_of(module)}, should be an nn.Module"
        self.last.module = module
        module.register_forward_pre_hook(lambda _, inputs: self._begin(Call(arguments, module), inputs))
        module.register_forward_hook(lambda _, inputs, result: self._end(inputs, result))
        return module

    def _begin(self, call, arguments):
        call.arguments = deepcopy(tuple(x.detach() if isinstance(x, Tensor) else x for x in arguments))
        call.planted, self.last = getattr(call.module, "planted", None), call
        call.is_exact = bool(call.planted) and not call.module.training

    def _end(self, arguments, result):
        allowed = (tuple, list) if self.returns is tuple else self.returns
        assert isinstance(result, allowed), f"saw {_kind_of(result)} returned, should be a {self.returns.__name__}"
        self.last.result = result.detach().clone() if isinstance(result, Tensor) else result
        for name, before, after in zip(self.names, self.last.arguments, arguments, strict=False):
            changed = isinstance(before, Tensor) and not torch.equal(before, after)
            assert not changed, f"saw the caller's `{name}` changed in place, should be left as it was"
        return result


def _kind_of(value):
    return "None" if value is None else f"a {type(value).__name__}"


def functions_of(piece):
    """The function, or the class's own methods, without their decorators."""
    members = vars(piece).values() if inspect.isclass(piece) else [piece]
    return [function for member in members if inspect.isfunction(function := inspect.unwrap(member))]


def code_of(piece):
    return {function.__code__ for function in functions_of(piece)}


def stub_that_raised(error):
    """The code that says `raise NotImplementedError`. torch raises the same for other reasons."""
    is_stub = isinstance(error, NotImplementedError) and is_raised_on_purpose(error)
    return innermost(error).tb_frame.f_code if is_stub else None
