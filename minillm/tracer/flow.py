"""Follows axes through torch's primitive operations, counts FLOPs, and notices attention."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.weak import WeakIdKeyDictionary

from ..probe.guesses import MASKED
from ..probe.modes import Primitives
from ..probe.operations import tensors_in
from .axes import Axis, unify

# The axes of the last two tensor arguments and of the result.
PRODUCTS = dict.fromkeys(["mm", "addmm"], "ij jk ik") | dict.fromkeys(["bmm", "baddbmm"], "bij bjk bik")
PRODUCTS |= dict.fromkeys(["mv", "addmv"], "ij j i") | {"dot": "j j "}


@contextmanager
def unfused() -> Iterator[None]:
    """A fused kernel hides its mask, weights and products, so inside this block all is computed step by step."""
    with sdpa_kernel(SDPBackend.MATH), ExitStack() as undo:
        undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        libraries: list[Any] = [torch.backends.mkldnn, torch.backends.cudnn]  # they fuse recurrent layers
        for library in libraries:
            undo.callback(setattr, library, "enabled", library.enabled)
            library.enabled = False
        yield


def storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def is_dense(value: Any) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested


def dense_tensors_in(value: Any) -> list[Tensor]:
    return list(filter(is_dense, tensors_in(value)))


@dataclass
class Softmax:
    """One that stands between two batched products is attention."""

    module: str
    weights: Tensor
    mask: Tensor
    head_widths: list[Axis]


class Flow(Primitives):
    def __init__(self, inputs: list[Tensor], before_write: Callable[[Tensor], None]) -> None:
        super().__init__()
        self.inputs, self.before_write = inputs, before_write
        self.known = WeakIdKeyDictionary()  # tensor -> its axes and strides
        self.module, self.flops = "", dict[str, int]()  # the innermost running module; each module's own FLOPs
        self.lookups: list[tuple[Tensor, list[Axis]]] = []  # an input, and the axes of the table that it indexed
        self.joins: list[tuple[Axis, list[Axis]]] = []  # a concatenated axis and its pieces
        self.attention: list[Softmax] = []
        self._scores: tuple[int, Axis] | None = None  # the last batched product's size and inner axis
        self._softmax: Softmax | None = None
        self._exponentials: tuple[int, Tensor] | None = None  # where the last are stored, and which are 0
        self._complex = Axis(2)  # the real and the imaginary part

    def axes(self, tensor: Tensor) -> list[Axis]:
        if tensor not in self.known or [axis.size for axis in self.known[tensor][0]] != list(tensor.shape):
            self.known[tensor] = [Axis(size) for size in tensor.shape], tensor.stride()
        return self.known[tensor][0]

    def run(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        schema = func._schema.arguments
        named = {each.name: each.default_value for each in schema} | kwargs
        named |= {each.name: value for each, value in zip(schema, args, strict=False)}
        for tensor in dense_tensors_in([named[a.name] for a in schema if a.alias_info and a.alias_info.is_write]):
            self.before_write(tensor)
        inputs = dense_tensors_in(args)
        result = func(*args, **kwargs)
        for output in dense_tensors_in(result) if inputs else ():
            self._follow(func, named, inputs, output)
        return result

    def _follow(self, func: Any, named: dict[str, Any], inputs: list[Tensor], output: Tensor) -> None:
        name, first = func.overloadpacket.__name__, inputs[0]
        if torch.Tag.inplace_view in func.tags and first in self.known:
            axes, strides = self.known.pop(first)  # from before `transpose_` or the like changed them
            return self._view(axes, strides, output)
        source, result = self.axes(first), self.axes(output)
        if name in PRODUCTS and len(inputs) > 1:
            self._product(PRODUCTS[name].split(" "), inputs[-2], inputs[-1], output)
            for bias in inputs[:-2]:
                self._align(self.axes(bias), result)
        elif name == "_grouped_mm":  # a mixture of experts' products
            self._count(output.numel() * first.size(-1))
        elif name == "convolution":
            self._convolution(named, output)
        elif name == "embedding" or (name == "index" and len(named["indices"]) == 1 and first.dim() == 2):
            if inputs[1].dtype != torch.bool:
                self._align([*self.axes(inputs[1]), source[1]], result)
                self.lookups += [(ids, source) for ids in self.inputs if storage(ids) == storage(inputs[1])]
        elif name == "nll_loss_forward":
            self._align(source[:-1], self.axes(inputs[1]))
        elif name in ("view", "_unsafe_view") and first.dtype == output.dtype:
            unify(source, result)
        elif name == "view_as_complex":
            self._align(source, [*result, self._complex])
        elif name == "view_as_real":
            self._align([*source, self._complex], result)
        elif torch.Tag.pointwise in func.tags or name in ("cat", "masked_fill_", "copy_", "native_layer_norm"):
            for tensor in inputs:
                self._align(self.axes(tensor), result)
            if name in ("exp", "exp_"):
                self._exponentials = storage(output), output == 0
            elif name in ("div", "div_") and self._exponentials and self._exponentials[0] == storage(first):
                self._notice_written_softmax(output, self._exponentials[1])
            if name == "cat" and all(tensor.dim() == output.dim() for tensor in inputs):
                self.joins.append((result[named["dim"]], [self.axes(tensor)[named["dim"]] for tensor in inputs]))
        elif storage(first) == storage(output):
            self._view(source, first.stride(), output)
        elif name == "stack":
            for tensor in inputs:
                self._align(self.axes(tensor), _without(result, named["dim"]))
        elif output.dim() < first.dim() and named.get("dim") is not None:  # a reduction
            self._align(_without(source, named["dim"]), result)
        elif output.dim() == first.dim() and not name.startswith("new_"):
            self._align(source, result)
            if name in ("_softmax", "_safe_softmax") and first.dim() > 2 and named["dim"] in (-1, first.dim() - 1):
                self._notice_softmax(output, first < MASKED)

    def _align(self, left: list[Axis], right: list[Axis]) -> None:
        """As in broadcasting: from the right, where the sizes agree."""
        for a, b in zip(reversed(left), reversed(right), strict=False):
            if a.size == b.size:
                unify([a], [b])

    def _view(self, source: list[Axis], strides: tuple[int, ...], output: Tensor) -> None:
        """However it is transposed, sliced or expanded, an axis that is left whole keeps its size and stride."""
        for axis, stride in zip(self.axes(output), output.stride(), strict=True):
            same = [old for old, step in zip(source, strides, strict=True) if (old.size, step) == (axis.size, stride)]
            if len(same) == 1:
                unify(same, [axis])

    def _product(self, equation: list[str], left: Tensor, right: Tensor, output: Tensor) -> None:
        axes: dict[str, Axis] = {}
        for letters, tensor in zip(equation, (left, right, output), strict=True):
            for letter, axis in zip(letters, self.axes(tensor), strict=True):
                unify([axes.setdefault(letter, axis)], [axis])
        self._count(math.prod(axis.size for axis in axes.values()))
        if "b" in axes:
            if self._softmax and self._softmax.weights.numel() == left.numel():
                self._softmax.head_widths.append(axes["k"])
                self.attention.append(self._softmax)
            self._scores, self._softmax = (output.numel(), axes["j"]), None

    def _notice_softmax(self, weights: Tensor, mask: Tensor) -> None:
        if self._scores and self._scores[0] == weights.numel():
            self._softmax = Softmax(self.module, weights, mask, [self._scores[1]])

    def _notice_written_softmax(self, quotient: Tensor, mask: Tensor) -> None:
        if quotient.dim() > 2 and (quotient.sum(dim=-1) - 1).abs().max() < 0.05:
            self._notice_softmax(quotient, mask)

    def _convolution(self, named: dict[str, Any], output: Tensor) -> None:
        weight, given = named["weight"], named["input"]
        source, result = self.axes(given), self.axes(output)
        self._count((given if named["transposed"] else output).numel() * weight[0].numel())
        self._align(_without(source, 1), _without(result, 1))
        if named["groups"] == given.size(1):  # each channel on its own
            self._align(source[1:2], result[1:2])
        if not named["transposed"]:
            self._align(self.axes(weight)[:2], [result[1], source[1]])

    def _count(self, multiplications: int) -> None:
        self.flops[self.module] = self.flops.get(self.module, 0) + 2 * multiplications  # each comes with an addition


def _without(axes: list[Axis], dims: int | list[int]) -> list[Axis]:
    dropped = {dim % len(axes) for dim in ([dims] if isinstance(dims, int) else dims)}
    return [axis for dim, axis in enumerate(axes) if dim not in dropped]
