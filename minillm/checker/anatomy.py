"""What a model is made of, as one call shows it."""

from functools import cached_property

import torch
from torch import Tensor

from ..probe import sublayers, weights
from ..probe.graph import RECURRENT, Graph
from ..probe.operations import Operation
from ..probe.state import is_weight
from ..probe.sublayers import Attention
from .law import NotChecked
from .subject import Subject
from .twins import unmistakable_size


class Anatomy:
    """With `repeated`, the input is one token again and again, so that only positions can tell two places apart."""

    def __init__(self, model: Subject, repeated: bool = False) -> None:
        if model.profile.is_quantized:
            raise NotChecked("a quantized layer does not show what it does")
        model.set(shaken=True)
        rows = model.profile.fewest_rows
        ids = model.tokens(rows, unmistakable_size(model))
        ids = ids if model.takes(ids) else model.example()[:rows]
        self.model, self.rows, self.length = model, rows, ids.size(1)
        self.graph = Graph(model.record(torch.full_like(ids, int(ids[0, 0])) if repeated else ids))
        self.attentions = sublayers.attentions(self.graph)
        self.recurrent = [operation for operation in self.graph.operations if operation.name in RECURRENT]

    @classmethod
    def of(cls, model: Subject, repeated: bool = False) -> Anatomy:
        if repeated not in model.anatomies:
            model.anatomies[repeated] = cls(model, repeated)
        return model.anatomies[repeated]

    @cached_property
    def layers(self) -> list[list[Attention]]:
        found = [each for each in self.attentions if sublayers.is_dot_product(self.graph, each)]
        return sublayers.by_depth(self.graph, found)

    def is_among_the_ids(self, attention: Attention) -> bool:
        operands = set(map(id, attention.mixing.args[:3]))  # not its mask
        parents = [parent for parent in attention.mixing.parents if operands.intersection(map(id, parent.outputs))]
        reads_only_them = all(parent.reads_input for parent in parents or attention.mixing.parents[:1])
        return reads_only_them and attention.weights.shape[-2:] == (self.length, self.length)

    def maps(self, layer: list[Attention]) -> Tensor:
        """(rows * heads, queries * keys)"""
        square = filter(self.is_among_the_ids, layer)
        return torch.cat([each.weights.reshape(-1, each.weights.shape[-2:].numel()) for each in square])

    @cached_property
    def steady(self) -> list[Attention]:
        """The attentions among the ids whose input is the same at every position."""
        graph, found = self.graph, filter(self.is_among_the_ids, self.attentions)
        inputs = {each: map(graph.given, sublayers.entrances(graph, each)) for each in found}
        return [each for each, given in inputs.items() if all(sublayers.is_steady(x, self.length) for x in given)]

    @cached_property
    def sum_with_positions(self) -> Operation | None:
        """Where something that is no activation is first added, so that a repeated token's positions differ."""
        graph, first = self.graph, next(filter(self.is_among_the_ids, self.attentions), None)
        if first is None or first in self.steady:
            return None
        sums = (op for op in graph.before(sublayers.entrances(graph, first)) if "add" in op.name and op.reads_input)
        return next((total for total in sums if len(graph.inputs(total)) == 1 and not graph.is_norm(total)), None)

    @property
    def learns_a_table_of_positions(self) -> bool:
        if not (total := self.sum_with_positions):
            return False
        tables = (parent for parent in total.parents if parent not in self.graph.inputs(total))
        given = [x for op in (total, *(op for table in tables for op in table.ancestors(bool))) for x in op.inputs]
        return any(is_weight(x) and x.requires_grad for x in given)


def by_distance(attention: Attention) -> Tensor:
    """Each score less that of the query for its own key; NaN where it is masked."""
    scores = attention.weights.cpu().double().log().nan_to_num(neginf=torch.nan)
    return scores - scores.diagonal(dim1=-2, dim2=-1)[..., None]


def describe(model: Subject) -> str:
    """Such as "3 post-norm blocks, 4 heads, learned positions, tied"."""
    anatomy, table = Anatomy.of(model, repeated=True), model.profile.table
    facts = sorted({f"{op.name.partition('_')[0].upper()} layers" for op in anatomy.recurrent})
    if blocks := [layer for layer in anatomy.layers if anatomy.is_among_the_ids(layer[0])]:
        heads = len(anatomy.maps(blocks[0])) // anatomy.rows
        facts += [_counted(len(blocks), f"{_norm_placement(anatomy, blocks[0][0])}block"), _counted(heads, "head")]
        facts.append(_positions(anatomy, blocks[0][0]))
    if model.convention.call.source:
        facts.append("an encoder")
    if table is not None:
        facts.append("tied" if weights.second_use(model.profile.operations, table) else "untied")
    return ", ".join([*facts, f"{model.profile.weights:,} weights"])


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _norm_placement(anatomy: Anatomy, attention: Attention) -> str:
    graph = anatomy.graph
    later = (operation for operation in graph.operations if operation.index > attention.mixing.index)
    total = next((op for op in later if op in graph.sums), None)
    if total and graph.is_normalised(total):
        return "post-norm "
    return "pre-norm " if any(map(graph.is_norm, graph.before([attention.mixing]))) else ""


def _positions(anatomy: Anatomy, attention: Attention) -> str:
    if attention in anatomy.steady:
        varies = any(by_distance(each).nan_to_num().abs().max() > 1e-3 for each in anatomy.steady)
        return "rotary or relative positions" if varies else "no positions"
    if not anatomy.sum_with_positions:
        return "other positions"
    return "learned positions" if anatomy.learns_a_table_of_positions else "fixed positions"
