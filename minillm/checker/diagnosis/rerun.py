"""Looks for a leak where there is no model to call, by running a step's recorded operations again."""

from contextlib import suppress

import torch
from torch import Tensor

from ...probe import guesses
from ...probe.operations import Operation, tensors_in
from ...probe.script.run import Batch
from ...probe.state import random_state_kept


def _again(head: Operation, read: Tensor, ids: Tensor) -> Tensor:
    """The logits, had these ids been read."""
    new = {id(read): ids}
    with torch.no_grad(), random_state_kept(head.outputs[0].device):  # so that dropout falls alike each time
        for operation in head.ancestors(lambda _: True):
            if any(id(x) in new for x in operation.inputs):
                result = operation.again(lambda x: new.get(id(x), x))
                new.update(zip(map(id, operation.outputs), tensors_in(result), strict=True))
    return new[id(head.outputs[0])]


def sees_the_future(batch: Batch) -> bool | None:
    """Whether changing the second half of each row moves more predictions than stand there. None if it cannot tell."""
    rows = batch.alignment
    if not rows or len(batch.scoring.heads) > 1:
        return None
    [head], [read] = batch.scoring.heads, rows.read
    changed = torch.atleast_2d(read.clone())
    late = (changed if changed.cpu().equal(rows.ids) else changed.T)[:, rows.ids.size(1) // 2 :]
    late.copy_(torch.where(late == read.max(), read.min(), read.max()))
    with suppress(Exception):  # an operation may fit only the ids that it had
        before, after = (_again(head, read, ids).flatten(0, -2) for ids in (read.clone(), changed.view_as(read)))
        moved = int(((before - after).abs().amax(dim=1) > guesses.DOUBTFUL * before.abs().max()).sum())
        return moved > late.numel() if moved >= late.numel() and len(before) == read.numel() else None
    return None
