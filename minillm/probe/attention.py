"""Reads attention's scale and its mask's fill from the operations of one call."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from .graph import FUSED_ATTENTION, PRODUCTS, PROJECTIONS
from .guesses import WEAK_FILL
from .operations import REARRANGING, Operation


@dataclass(frozen=True)
class Scale:
    value: float
    head_width: int
    location: str | None


def is_softmax(operation: Operation) -> bool:
    """torch's, or its last step when it is written by hand: exp(x) / sum(exp(x)), or exp(x - logsumexp(x))."""
    if "div" in operation.name and len(operation.parents) == 2:
        above, below = (parent.ancestors(_is_slight) + parent.parents for parent in operation.parents)
        sums = [op for op in (*below, *(p for op in below for p in op.parents)) if op.name == "sum"]
        is_exp = any(op.name == "exp" for step in above for op in (step, *step.parents))
        return is_exp and any(operation.parents[0] in total.parents for total in sums)
    if operation.name == "exp":
        return any(op.name in ("logsumexp", "log_softmax") for p in operation.parents for op in (p, *p.parents))
    return operation.name == "softmax"


def _is_slight(operation: Operation) -> bool:
    return operation.name in REARRANGING | {"add", "clamp", "clamp_min", "masked_fill", "tril"}


def scales(operations: list[Operation], length: int) -> Iterator[Scale]:
    """For each attention, the product of the constants between its projections and its softmax."""
    for operation in operations:
        if operation.name == "multi_head_attention_forward":
            width = operation.args[3] // operation.args[4]
            yield Scale(width**-0.5, width, operation.location)
        elif operation.name == "scaled_dot_product_attention":
            width = operation.inputs[0].size(-1)
            yield _scale(operation, operation.kwargs.get("scale") or width**-0.5, width, operation.location)
        elif is_softmax(operation) and operation.outputs[0].shape.count(length) >= 2:
            product, factor, location = _back_to_a_product(operation)
            if product and product.name in PRODUCTS and len(operands := _operands(product)) == 2:
                (queries,) = [t for t in operands[0].outputs if product.uses(t)][:1]
                factor *= product.kwargs.get("alpha", 1)
                yield _scale(product, factor, queries.size(-1), location or product.location)


def _scale(product: Operation, factor: float, width: int, location: str | None) -> Scale:
    for operand in _operands(product)[:2]:  # the queries or keys may have been scaled beforehand
        factor *= _back_to_a_product(operand)[1]
    return Scale(factor, width, location)


def _operands(operation: Operation) -> list[Operation]:
    return [p for p in operation.parents if p.reads_input and p.outputs[0].is_floating_point()]


def _back_to_a_product(operation: Operation | None) -> tuple[Operation | None, float, str | None]:
    factor, location = 1.0, None
    while operation and operation.name not in {*PROJECTIONS, "embedding"}:
        if operation.name in ("mul", "rmul", "imul", "div", "truediv", "itruediv", "idiv"):
            numbers = [x for x in operation.args if not isinstance(x, Tensor) or x.numel() == 1]
            if numbers and (number := float(numbers[0])):
                factor, location = factor * number ** (1 if "mul" in operation.name else -1), operation.location
        operation = next(iter(_operands(operation)), None)
    return operation, factor, location


def weak_fill(operations: list[Operation], length: int) -> tuple[float, Operation] | None:
    """A mask's fill that scores could overcome, and the operation that applies it."""

    def fill(tensor: Tensor) -> float | None:
        if tensor.is_floating_point() and tensor.shape[-2:] == (length, length):
            value = float(tensor[..., 0, -1].max())
            return value if max(WEAK_FILL[0], torch.finfo(tensor.dtype).min) < value < WEAK_FILL[1] else None
        return None

    for operation in operations:
        if operation.name in {"softmax", "exp", *FUSED_ATTENTION}:
            for value in filter(None, map(fill, operation.inputs)):
                return value, operation.ancestors(lambda parent: any(map(fill, parent.values)))[0]
    return None
