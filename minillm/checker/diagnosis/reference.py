"""Finds where a model first parts from another that should compute the same."""

from collections import defaultdict

import torch
from torch import Tensor, nn

from ...probe.adapter import Adapter
from ...probe.graph import Graph
from ...probe.leak import difference
from ...probe.operations import REARRANGING, Operation
from ..law import Broken
from ..subject import Subject
from ..twins import shown


def subject_of(reference: object) -> Subject:
    """A plain function has no weights that could be held."""
    if isinstance(reference, nn.Module | Adapter):
        return Subject(reference)
    return Subject(Adapter(nn.Module(), reference))  # type: ignore[arg-type]


def disagreement(model: Subject, other: Subject, ids: Tensor, tolerance: float) -> Broken | None:
    ours, theirs = model.logits(ids).cpu(), other.logits(ids).cpu()
    if ours.size(-1) != theirs.size(-1):
        return Broken(f"the model scores {ours.size(-1):,} tokens, and the reference {theirs.size(-1):,}")
    shared = min(ours.size(1), theirs.size(1))  # either may give its last position only, or log-probabilities
    ours, theirs = (x[:, -shared:].float() - x[:, -shared:].float().amax(-1, keepdim=True) for x in (ours, theirs))
    if not (size := difference(theirs, ours, tolerance)):
        return None
    start = _first_parting(model.record(ids), other.record(ids.to(other.rig.device)), tolerance / 10)
    message = f"the logits differ from the reference's by {size:.2g}, and the two first part at a `{start.name}`"
    return Broken(message, start.location, counterexample=shown(ids))


def _first_parting(ours: list[Operation], theirs: list[Operation], tolerance: float) -> Operation:
    """The first operation whose numbers the other model never has, nor those of any operation that follows from it.

    The numbers are compared in sorted order, as the two may lay them out differently.
    """
    known = defaultdict(list)
    for operation in Graph(theirs).operations:
        for numbers in map(_sorted, operation.values):
            known[len(numbers)].append(numbers)

    def is_shared(operation: Operation) -> bool:
        numbers = _sorted(operation.values[0])
        within = tolerance * numbers.nan_to_num(0, 0, 0).abs().max()
        return any(numbers.allclose(other, 0, float(within)) for other in known[len(numbers)])

    graph = Graph(ours)
    innocent = set(graph.before(filter(is_shared, graph.operations)))
    return next((op for op in graph.operations if op not in innocent and op.name not in REARRANGING), ours[-1])


def _sorted(tensor: Tensor) -> Tensor:
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).cpu().float().flatten().sort().values
