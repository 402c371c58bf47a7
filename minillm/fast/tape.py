"""Runs a model's own `forward` on empty tensors, and lists what it does to each position.

What depends on neither the ids nor the weights, such as rotary angles, is really computed, and becomes a table.
"""

from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..model.attention import causal_mask
from ..model.backends import attention_backend
from .loading import Unreadable

BY_ID, BY_POSITION, ADD, RELU, NORM, TURN, LINEAR, ATTEND = range(8)
# These compute nothing, but for `aminmax`, by which the ids are checked.
FORMS = {"__get__", "size", "dim", "numel", "stride", "is_floating_point", "to", "expand_as", "aminmax"}
FORMS |= {"transpose", "flatten", "unflatten", "view_as_complex", "view_as_real"}


class Step(NamedTuple):
    kind: int
    width: int  # of its result, for one position
    inputs: tuple[int, ...]  # the places of earlier steps
    constants: tuple[Tensor, ...]
    heads: int


def steps_of(model: nn.Module, length: int) -> list[Step]:
    """The last gives the logits. Raises Unreadable at anything that it does not recognise."""
    tape = Tape(torch.zeros(1, length, dtype=torch.long))
    with attention_backend("torch"), tape:
        logits = model(tape.ids)
    require(tape.place_of(logits) == len(tape.steps) - 1)
    return tape.steps


def require(condition: object) -> None:
    if not condition:
        raise Unreadable


class Tape(TorchFunctionMode):
    """Each public method stands in for the torch function of its name."""

    def __init__(self, ids: Tensor) -> None:
        self.ids, self.T, self.steps = ids, ids.size(1), list[Step]()
        self.results: dict[int, tuple[int, Tensor]] = {ids.data_ptr(): (-1, ids)}  # by address

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        if not any(map(self._varies, (*args, *kwargs.values()))):
            return func(*args, **kwargs)
        if name not in FORMS:
            with suppress(TypeError, KeyError):  # it has other arguments than its stand-in, or none
                return vars(Tape)[name](self, *args, **kwargs)
            raise Unreadable
        result = func(*args, **kwargs)
        require(not isinstance(result, Tensor) or self._varies(result) == self._varies(args[0]))  # it made no copy
        return result

    def _varies(self, x: Any) -> bool:
        if isinstance(x, Tensor):
            return isinstance(x, nn.Parameter) or x.untyped_storage().data_ptr() in self.results
        return isinstance(x, list | tuple) and any(map(self._varies, x))

    def _add_step(self, kind: int, width: int, inputs: list[Tensor], *constants: Tensor, heads: int = 1) -> Tensor:
        require(all(type(x) is nn.Parameter or not self._varies(x) for x in constants))
        self.steps.append(Step(kind, width, tuple(map(self.place_of, inputs)), constants, heads))
        result = torch.empty(1, self.T, width, dtype=torch.float32)  # never touched, so it takes no memory
        self.results[result.data_ptr()] = len(self.steps) - 1, result
        return result

    def place_of(self, x: Tensor) -> int:
        """Of the step that made these (1, T, width) numbers."""
        require(x.shape[:2] == (1, self.T) and x.dtype == torch.float32 and x.is_contiguous())
        if x.untyped_storage().data_ptr() not in self.results:
            x = self._add_step(BY_POSITION, x[0, 0].numel(), [], x)
        place, whole = self.results[x.untyped_storage().data_ptr()]
        require(x.numel() == whole.numel())
        return place

    def embedding(self, ids: Tensor, weight: Tensor, max_norm: float | None = None, **_: Any) -> Tensor:
        are_places = ids.equal(torch.arange(self.T)[None]) and len(weight) >= self.T
        require(max_norm is None and (ids is self.ids or are_places))
        return self._add_step(BY_ID if ids is self.ids else BY_POSITION, weight.size(1), [], weight)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        require(isinstance(y, Tensor) and x.shape == y.shape and x.dim() == 3)
        return self._add_step(ADD, x.size(2), [x, y])

    def relu(self, x: Tensor) -> Tensor:
        return self._add_step(RELU, x.size(2), [x])

    def dropout(self, x: Tensor, training: bool = False, **_: Any) -> Tensor:
        require(not training)
        return x

    contiguous = dropout  # nothing either: whatever reads its result looks at the layout

    def layer_norm(self, x: Tensor, shape: tuple, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        require(weight is not None and bias is not None and weight.shape == bias.shape == shape == x.shape[2:])
        return self._add_step(NORM, x.size(2), [x], weight, bias, torch.tensor([eps], dtype=torch.float32))

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        bias = weight.new_zeros(len(weight)) if bias is None else bias
        require(x.shape[2:] == weight.shape[1:] and bias.shape == weight.shape[:1])
        return self._add_step(LINEAR, len(weight), [x], weight, bias)

    def mul(self, x: Tensor, turns: Tensor) -> Tensor:
        """Of complex numbers: (1, H, T, D / 2) by (T, D / 2)."""
        require(isinstance(turns, Tensor) and x.is_complex() and turns.is_complex() and x.shape[2:] == turns.shape)
        inputs = [torch.view_as_real(x).transpose(1, 2), torch.view_as_real(turns)[None]]
        result = self._add_step(TURN, inputs[0][0, 0].numel(), inputs, heads=x.size(1))
        return torch.view_as_complex(result.view(inputs[0].shape).transpose(1, 2))

    def scaled_dot_product_attention(self, q: Tensor, k: Tensor, v: Tensor, *mask: Tensor, **options: Any) -> Tensor:
        is_causal = options == {"is_causal": True} or (not options and mask and mask[0].equal(causal_mask(self.T)))
        require(is_causal and q.shape == k.shape == v.shape and q.dim() == 4)
        _, H, T, D = q.shape
        result = self._add_step(ATTEND, H * D, [x.transpose(1, 2) for x in (q, k, v)], heads=H)
        return result.view(1, T, H, D).transpose(1, 2)
