"""Measures a model's sublayers, sums and norms."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn

from ...probe import sublayers
from ...probe.crash import Crash, their_code
from ...probe.graph import MOMENTS, RECURRENT, Graph
from ...probe.leak import difference
from ...probe.operations import REARRANGING, Operation
from ...probe.sublayers import Attention
from ..anatomy import Anatomy
from ..subject import Subject


@dataclass(frozen=True)
class Sublayer:
    kind: str
    is_bypassed: bool
    end: str | None  # the line at which a sum should be


def sublayers_of(anatomy: Anatomy) -> Iterator[Sublayer]:
    graph = anatomy.graph
    for layer in anatomy.layers:
        # Of a cross-attention's inputs, the decoder's own is the one that was made last.
        entrance = max(sublayers.entrances(graph, layer[0]), key=lambda op: graph.inputs(op)[0].index)
        yield _sublayer(graph, "attention", entrance, {each.mixing for each in layer})
    for widening, narrowing in sublayers.feed_forwards(graph):
        if widening.index > anatomy.attentions[0].mixing.index:
            yield _sublayer(graph, "the feed-forward network", widening, {narrowing})


def _sublayer(graph: Graph, kind: str, entrance: Operation, inside: set[Operation]) -> Sublayer:
    around = set(graph.before([graph.output], lambda operation: operation not in inside))
    is_bypassed = graph.output in inside or not around.isdisjoint(sublayers.stream_at(graph, entrance))
    end = max(inside, key=lambda operation: operation.index)
    return Sublayer(kind, is_bypassed, None if is_bypassed else _next_sum_or_norm(graph, end).location)


def _next_sum_or_norm(graph: Graph, start: Operation) -> Operation:
    """Or the start, unless that is in the very module that called the sublayer."""
    step = start
    while graph.users[step] and not ("add" in step.name or step.name == "layer_norm"):
        step = graph.users[step][0]
    is_caller = step.module is not None and any(module is start.module for module in step.module.modules())
    return step if is_caller and graph.users[step] else start


def sum_of_a_normalised_input(graph: Graph) -> Operation | None:
    """A residual sum in a module that normalises its input first, and adds that."""
    for total in (operation for operation in graph.operations if operation in graph.sums and operation.module):
        inside = set(total.module.modules()) if total.module else set()
        for norm in (op for op in graph.inputs(total) if graph.is_norm(op) and op.module in inside):
            read = graph.nearest(norm, lambda operation: operation.module not in graph.written_norms)
            if read and all(operation.module not in inside for operation in read):
                return total
    return None


def norm_of_two_sublayers(graph: Graph) -> Operation | None:
    """The second use of a norm's gain, after a residual sum, unless whole layers are used twice."""

    def is_a_sublayer_apart(first: Operation, second: Operation) -> bool:
        sums = {total for total in graph.sums if first.index < total.index < second.index}
        return bool(sums) and first in graph.before(sums.intersection(graph.before([second])))

    first_uses: dict[object, Operation] = {}
    repeats = []
    for operation in graph.operations:
        owners: list[object] = [x for x in operation.inputs if isinstance(x, nn.Parameter)]
        if (module := operation.module) in graph.written_norms and module and list(module.parameters()):
            owners = [module]
        for first in {first_uses.setdefault(owner, operation) for owner in owners} - {operation}:
            if graph.is_layer(first) and (first.name in RECURRENT or is_a_sublayer_apart(first, operation)):
                return None
            repeats += [(first, operation)] if graph.is_norm(operation) else []
    return next((second for first, second in repeats if is_a_sublayer_apart(first, second)), None)


def lacks_a_final_norm(anatomy: Anatomy) -> bool:
    """In a stack of pre-norm blocks. Post-norm ones end in a norm by themselves."""
    graph = anatomy.graph
    if len(anatomy.layers) < 2 or not graph.sums or anatomy.recurrent or any(map(graph.is_normalised, graph.sums)):
        return False
    last = max(graph.sums, key=lambda operation: operation.index)
    may_be_a_norm = any(op.name in MOMENTS | {"tanh", "normalize"} for op in graph.operations if op.index > last.index)
    unnormalised = graph.before([graph.output], lambda operation: not graph.is_norm(operation))
    reaches_the_table = any(not graph.inputs(operation) for operation in unnormalised)
    return reaches_the_table and any(map(graph.is_norm, graph.operations)) and not may_be_a_norm


def _drops(operation: Operation) -> bool:
    return operation.name == "dropout" and bool(operation.kwargs.get("p"))


def second_dropout(operations: list[Operation]) -> Operation | None:
    """Only one straight after the first counts: dropout that is off returns its very input, for all to read."""
    for first, second in pairwise(operations):
        if _drops(first) and _drops(second) and first in second.parents and first.location != second.location:
            return second
    return None


def dropout_of_the_logits(operations: list[Operation]) -> Operation | None:
    steps = operations[-1].ancestors(lambda operation: operation.name in REARRANGING | {"log_softmax"})
    return next(filter(_drops, steps), None)


def sole_reader(graph: Graph, projection: Operation) -> Operation | None:
    """The projection that gets all of this one's output as it is, if nothing else gets any."""
    step = projection
    while len(graph.users[step]) == 1:
        step = graph.users[step][0]
        if graph.is_projection(step) and step.name == projection.name:
            return step if graph.given(step).numel() == projection.outputs[0].numel() else None
        if graph.origin(step) is not projection:
            break
    return None


def change_with_scale(model: Subject, graph: Graph, operations: list[Operation]) -> float:
    first = operations[0]
    x = 10 * torch.randn(graph.given(first).shape, generator=torch.Generator().manual_seed(0)).to(graph.given(first))

    def normalised(x: Tensor) -> Tensor:
        if first.module in graph.written_norms:
            return first.module(x)
        return first.again(lambda argument: x if argument is first.args[0] else argument)

    with suppress(Crash), model.rig.call(), their_code():  # it may need further arguments
        return difference(normalised(x), normalised(3 * x), max(0.02, 3 * model.tolerance))
    return 0.0


def is_unbiased(operation: Operation) -> bool:
    given = [value for value in operation.args if isinstance(value, bool)]
    choices = [operation.kwargs[name] for name in ("unbiased", "correction") if name in operation.kwargs] + given
    return operation.name in ("var", "std", "var_mean", "std_mean") and bool(next(iter(choices), True))


def division_in(operations: list[Operation]) -> Operation:
    return next((operation for operation in reversed(operations) if "div" in operation.name), operations[-1])


def order_of_groups(attention: Attention) -> list[int] | None:
    """For each head, the number of its values, if some but not all heads have the same."""
    values = attention.values
    if values is None or values.dim() != 4 or values.shape[:2] != attention.weights.shape[:2]:
        return None
    heads = [tuple(head.flatten().tolist()) for head in values[0]]
    distinct = list(dict.fromkeys(heads))
    return list(map(distinct.index, heads)) if 1 < len(distinct) < len(heads) else None


def repetition(attention: Attention) -> Operation:
    steps = attention.mixing.ancestors(lambda op: op.name in {*REARRANGING, "repeat", "tile", "cat"})
    return next((op for op in reversed(steps) if op.name in ("repeat", "tile", "cat", "expand")), attention.mixing)


def sum_over_a_group(graph: Graph, attention: Attention) -> Operation | None:
    """The einsum that makes its scores, if it sums over an axis that only the queries have."""
    for product in graph.nearest(attention.softmax, graph.is_layer):
        if product.name == "einsum" and len(product.inputs) == 2 and "->" in (equation := str(product.args[0])):
            queries, rest = equation.replace(" ", "").split(",")
            sizes = zip(queries[::-1], product.inputs[0].shape[::-1], strict=False)
            if any(axis not in rest and size > 1 for axis, size in sizes if axis.isalpha()):
                return product
    return None
