"""Finds a transformer's attentions and feed-forward networks among its operations, however they are written."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from .attention import is_softmax
from .graph import FUSED_ATTENTION, Graph
from .operations import REARRANGING, Operation

_AFTER_A_SOFTMAX = REARRANGING | {"mul", "div", "truediv", "masked_fill", "tril"}


@dataclass(frozen=True, eq=False)
class Attention:
    mixing: Operation  # where the weights meet the values
    softmax: Operation  # the same operation, if that is fused
    weights: Tensor  # as a rule (..., queries, keys)
    values: Tensor | None  # nn.MultiheadAttention does not show them

    @property
    def totals(self) -> Tensor:
        """Of each query's weights. Mixing values that are all 1 gives them, whichever axes the product joins."""
        if self.mixing is self.softmax:
            return self.weights.sum(dim=-1)
        return self.mixing.again(lambda x: torch.ones_like(x) if x is self.values else x)


def attentions(graph: Graph) -> list[Attention]:
    found = (_attention(graph, operation) for operation in graph.operations if graph.is_mixing(operation))
    return [attention for attention in found if attention]


def is_dot_product(graph: Graph, attention: Attention) -> bool:
    """Other softmaxes weigh experts, or streams."""
    return attention.mixing is attention.softmax or any(
        map(graph.is_mixing, graph.nearest(attention.softmax, graph.is_layer))
    )


def _attention(graph: Graph, mixing: Operation) -> Attention | None:
    operands = mixing.inputs
    if mixing.name == "multi_head_attention_forward":
        shown = mixing.kwargs | {"need_weights": True, "average_attn_weights": False}
        return Attention(mixing, mixing, mixing.function(*mixing.args, **shown)[1], None)
    if mixing.name in FUSED_ATTENTION:  # if value j is the j-th unit vector, the output is the weights
        q, k, v = (mixing.kwargs.get(name, x) for name, x in zip(("query", "key", "value"), operands, strict=False))
        units = torch.eye(v.size(-2)).to(v).expand(*v.shape[:-1], -1)
        options = {name: value for name, value in mixing.kwargs.items() if name not in ("query", "key", "value")}
        return Attention(mixing, mixing, mixing.function(q, k, units, *mixing.args[3:], **options), v)
    for parent in graph.inputs(mixing):
        step = parent
        while step.name in _AFTER_A_SOFTMAX and len(graph.inputs(step)) == 1:
            step = graph.inputs(step)[0]
        others = [x for x in operands if not any(x is y for y in parent.outputs)]
        if is_softmax(step) and len(others) == 1:
            return Attention(mixing, step, step.values[0], others[0])
    return None


def by_depth(graph: Graph, found: list[Attention]) -> list[list[Attention]]:
    """Those that work side by side, as heads do that are modules of their own."""
    mixings, depth, groups = {each.mixing for each in found}, dict[Operation, int](), defaultdict(list)
    for operation in graph.operations:
        depth[operation] = max((depth[parent] for parent in graph.inputs(operation)), default=0)
        if operation in mixings:
            depth[operation] += 1
    for attention in found:
        groups[depth[attention.mixing], attention.mixing.reads_input].append(attention)
    return list(groups.values())


def entrances(graph: Graph, attention: Attention) -> list[Operation]:
    """The operations that make its queries, keys and values."""
    if attention.mixing.name == "multi_head_attention_forward":
        return [attention.mixing]
    return graph.nearest(attention.mixing, graph.is_projection) or [attention.mixing]


def feed_forwards(graph: Graph) -> Iterator[tuple[Operation, Operation]]:
    """Each projection that widens a token, and the one that brings it back to its width."""
    for narrowing in filter(graph.is_projection, graph.operations):
        feeders = graph.nearest(narrowing, graph.is_layer)
        widens = bool(feeders) and all(graph.is_projection(each) and graph.growth(each) > 1 for each in feeders)
        if widens and graph.given(feeders[0]).numel() == narrowing.outputs[0].numel():
            yield feeders[0], narrowing


def stream_at(graph: Graph, entrance: Operation) -> list[Operation]:
    """What a sublayer reads, and the same before its norm: back to the last residual sum."""

    def is_an_end(operation: Operation) -> bool:
        return operation in graph.sums

    return graph.nearest(entrance, is_an_end) + graph.before([entrance], lambda op: not is_an_end(op))[:-1]


def is_steady(tensor: Tensor | None, length: int) -> bool:
    """Whether it is the same at every position."""
    if tensor is None or length not in tensor.shape:
        return True
    first = tensor.narrow(tensor.shape.index(length), 0, 1)
    return bool((tensor - first).abs().max() <= 10 * torch.finfo(tensor.dtype).eps ** 0.7 * tensor.abs().max())
