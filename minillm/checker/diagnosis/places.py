"""Pads a model's input, and finds where positions come in."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from ...probe import guesses, sublayers, weights
from ...probe.crash import Crash
from ...probe.graph import PRODUCTS, Graph
from ...probe.leak import difference, where_runs_part
from ...probe.operations import Operation, Recording
from ...probe.sublayers import Attention
from ..anatomy import Anatomy
from ..law import Broken, Doubtful, Verdict
from ..subject import NOTHING, Subject


def order_of_the_source_matters(model: Subject) -> bool:
    sources = model.convention.call.sources(ids := model.example())
    place = next((place for place in range(1, sources.size(1)) if sources[0, place] != sources[0, 0]), None)
    if place is None or Anatomy.of(model).recurrent or not Anatomy.of(model).layers:  # these may just forget
        return True
    swapped = sources.clone()
    swapped[:, [0, place]] = sources[:, [place, 0]]
    before, after = (model.logits_given(ids, each) for each in (sources, swapped))
    return bool(difference(before, after, model.tolerance / 10))


def _after_the_entrances(anatomy: Anatomy, attention: Attention) -> list[Operation]:
    return anatomy.graph.before([attention.mixing], lambda operation: not anatomy.graph.is_projection(operation))


def first_unsteady(anatomy: Anatomy, attention: Attention) -> Operation:
    steps = _after_the_entrances(anatomy, attention)
    return next((op for op in steps if not sublayers.is_steady(op.values[0], anatomy.length)), attention.softmax)


def turn_before_the_projections(anatomy: Anatomy, attention: Attention) -> Operation | None:
    """The first step that makes two positions differ, if it multiplies by a fixed table on the way into attention."""
    graph = anatomy.graph
    steps = (op for op in graph.before(sublayers.entrances(graph, attention)) if op.reads_input)
    start = next((op for op in steps if not sublayers.is_steady(op.values[0], anatomy.length)), None)
    if start is None or start.name not in {"mul", *PRODUCTS} or len(graph.inputs(start)) != 1:
        return None
    with_its_table = start.ancestors(lambda operation: not graph.inputs(operation) and not graph.users[operation])
    return None if any(isinstance(x, nn.Parameter) for op in with_its_table for x in op.args) else start


def learns_positions(anatomy: Anatomy, attention: Attention) -> bool:
    """Whether a weight acts on the scores once they vary, as a table of positions or a gain after the rotation does."""
    start = first_unsteady(anatomy, attention)
    later = [op for op in _after_the_entrances(anatomy, attention) if op.index >= start.index]
    later += [op for step in later for p in step.parents if not p.reads_input for op in p.ancestors(bool)]
    return any(isinstance(x, nn.Parameter) and x.requires_grad for op in later for x in weights.leaves_used(op))


def fixed_table(anatomy: Anatomy, total: Operation) -> Tensor | None:
    """What this sum adds to the embeddings, as (T, E), if it varies along them and no weight goes into it."""
    embeddings = anatomy.graph.inputs(total)[0].outputs
    added = [x.detach() for x in total.inputs if not any(x is each for each in embeddings)]
    if anatomy.learns_a_table_of_positions or len(added) != 1 or anatomy.length not in added[0].shape[:-1]:
        return None
    table = added[0].movedim(added[0].shape.index(anatomy.length), 0).reshape(anatomy.length, -1, added[0].size(-1))
    is_even = table.size(-1) % 2 == 0  # or a last sine has no partner
    return table[:, 0].cpu().double() if is_even and not sublayers.is_steady(table, anatomy.length) else None


def rotary_angles(anatomy: Anatomy) -> tuple[Operation, Tensor] | None:
    """The product with a fixed table of sines on the way to the scores, and how far each pair turns in one step."""
    for attention in anatomy.steady[:1]:
        for step in (op for op in _after_the_entrances(anatomy, attention) if op.name == "mul"):
            activations = [x for parent in anatomy.graph.inputs(step) for x in parent.outputs]
            for table in (x for x in step.inputs if not any(x is each for each in activations)):
                if table.dim() > 1 and table.shape[:-1].numel() == anatomy.length:
                    sines = (table.imag if table.is_complex() else table).reshape(anatomy.length, -1).cpu().double()
                    if sines[1].any() and not sines[0].any():
                        return step, sines[1].abs()[sines[1] != 0]
    return None


def padding_id(model: Subject, configs: bool = False) -> int | None:
    """The id that the model names as padding."""
    holders = [*model.module.modules(), *(getattr(model.module, name, None) for name in guesses.CONFIGS if configs)]
    settings = (item for holder in holders for item in getattr(holder, "__dict__", {}).items())
    named = (value for name, value in settings if guesses.PADDING_ID.fullmatch(name.lower()) and type(value) is int)
    return next((value for value in named if 0 <= value < model.profile.vocabulary), None)


class Padded:
    """Padding goes after a decoder's source, or else before the ids: after those, the causal mask hides it anyway."""

    def __init__(self, model: Subject) -> None:
        self.model, call = model, model.convention.call
        self.in_source, self.names = bool(call.source), call.signature.parameters
        self.ids = model.example()[:2, : None if self.in_source else max(1, model.convention.length - 2)]
        self.pad = padding_id(model, configs=not self.in_source)
        self.pad = model.seen.source_padding if self.pad is None else self.pad
        self.mask_name = next((name for name in self.names if guesses.PADDING_MASK.fullmatch(name)), None)
        if self.mask_name and not self._finds_polarity():
            self.mask_name = None
        self.is_possible = bool(self.mask_name) or (self.in_source and self.pad is not None and self._runs(2))

    def _finds_polarity(self) -> bool:
        """A mask that hides nothing must change nothing. If either sense passes that, the one that works is meant."""
        fitting = []
        for real in (1, True, False):  # what the mask holds for a token that is no padding
            self.real = real
            runs = self._runs(0) and self._runs(2) and self.model.takes(self.ids) and not self.logits(0).isnan().any()
            if runs and not difference(self.logits(0), self.model.logits(self.ids), self.model.tolerance):
                if not self.leakage():
                    return True
                fitting.append(real)
        self.real = fitting[0] if fitting else 1
        return bool(fitting)

    def leakage(self) -> float:
        return difference(self.logits(2), self.logits(2, other=True), self.model.tolerance)

    @property
    def is_in_the_source_already(self) -> bool:
        source = self.model.convention.call.source
        return source is not None and source[-1] == self.model.seen.source_padding

    def change_with_its_vector(self) -> float:
        """How far the logits move when the padding's row of the source's table is changed."""
        model, before = self.model, self.model.logits(self.ids)
        self.pad = model.seen.source_padding
        lookups = (op for op in model.record(self.ids) if op.name == "embedding" and not op.reads_input)
        table = next((op.args[1] for op in lookups if (op.args[0] == self.pad).sum() > len(self.ids)), None)
        if table is None:
            return 0.0
        table.data[self.pad] = table.data[self.pad - 1 if self.pad else 1].flip(0)
        others = [id for id in range(before.size(-1)) if id != self.pad]  # its own logit may be tied to that row
        after = model.logits_given(self.ids)
        return difference(before[..., others].diff(), after[..., others].diff(), model.tolerance)

    def _runs(self, count: int) -> bool:
        with suppress(Crash):
            return self.logits(count) is not None
        return False

    def logits(self, count: int, other: bool = False, around: Any = NOTHING) -> Tensor:
        """Of the real tokens, with `count` pads. With `other`, the mask hides ordinary tokens instead."""
        model = self.model
        text = model.convention.call.sources(self.ids) if self.in_source else self.ids
        pads = text.new_full((len(text), count), self.pad or 0)
        parts = [text[:, :1].expand_as(pads) if other else pads, text]
        is_real = [torch.zeros_like(pads), torch.ones_like(text)]
        padded, mask = (torch.cat(each[::-1] if self.in_source else each, dim=1) for each in (parts, is_real))
        given = {self.mask_name: mask if type(self.real) is int else mask == int(self.real)} if self.mask_name else {}
        if self.in_source:
            return model.logits_given(self.ids, padded, around, **given)
        if guesses.POSITIONS in self.names:  # such a model leaves them to its caller
            given[guesses.POSITIONS] = (mask.cumsum(dim=1) - 1).clamp(min=0) + self._first_position()
        return model.logits_given(padded, None, around, **given)[:, -text.size(1) :]

    def _first_position(self) -> int:
        """RoBERTa's start after its padding id."""
        tables = [op for op in self.model.profile.operations if op.name == "embedding" and op.args[0].numel()]
        counting = [op.args[0].flatten() for op in tables if op.args[1] is not self.model.profile.table]
        return next((int(x[0]) for x in counting if len(x) > 1 and x[1] == x[0] + 1 and self.pad == x[0] - 1), 0)

    def leak(self, size: float) -> Verdict:
        runs = [Recording(self.ids), Recording(self.ids)]
        for other, recording in enumerate(runs):
            self.logits(2, bool(other), recording)
        length = self.ids.size(1) + 2 if not self.in_source else len(self.model.convention.call.source or ()) + 2
        real = slice(None, -2) if self.in_source else slice(2, None)

        def real_part(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor] | None:
            index = tuple(real if size == length else slice(None) for size in a.shape)
            return (a[index], b[index]) if real in index and a.shape == b.shape else None

        culprit = where_runs_part(runs[0].operations, runs[1].operations, real_part, self.model.tolerance)
        message = f"tokens that `{self.mask_name}` hides move the other tokens' logits by {size:.2g}"
        if not Anatomy.of(self.model).attentions or culprit.name in ("conv1d", "cumsum"):
            return Doubtful(message, culprit.location, cause="a recurrent layer reads them all. Pad on the right.")
        return Broken(message, culprit.location, cause="the mask is not handed on to every attention, or is inverted.")

    def _attentions_to_the_padding(self) -> list[Attention]:
        """Or all, if no other length can be tried."""
        with suppress(Crash):
            self.logits(2, around=(recording := Recording(self.ids)))
            found = sublayers.attentions(Graph(recording.operations))
            keys = len(self.model.convention.call.source or ()) + 2
            if reading := [each for each in found if each.weights.size(-1) == keys and each.weights[..., -1].any()]:
                return reading
        return Anatomy.of(self.model).attentions

    def shift(self, size: float) -> Verdict:
        if self.in_source:
            found = self._attentions_to_the_padding()
            message = f"padding after the source, id {self.pad}, moves the logits by {size:.2g}"
            cause = "the encoder reads it, or attention gives it a share. Mask it, or always pad to one length."
            return Doubtful(message, found[0].softmax.location if found else None, cause=cause)
        cause = "positions are counted from the first pad, not from the first token. Count them from the mask."
        return Doubtful(f"two pads before a text move its logits by {size:.2g}", cause=cause)
