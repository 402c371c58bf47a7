"""Reads how a script turns its logits into one number."""

import torch

from ...probe.operations import Operation
from ...probe.script.run import Run
from ...probe.script.scoring import Scoring, reduction_in

MOST_ACCUMULATED = 64  # batches; a smaller divisor may be their number


def other_loss(run: Run) -> Operation | None:
    """One for numbers, where the output layer has a logit for each token."""
    if not run.batches or (scoring := run.batches[-1].scoring).losses or not scoring.heads:
        return None
    sizes = {len(lookup.args[1]) for lookup in run.batches[-1].lookups}
    found = (op for op in scoring.between if op.name.endswith("_loss") or op.name.startswith("binary_cross"))
    return next(found, None) if scoring.classes in sizes else None


def softmax_over_another_axis(scoring: Scoring) -> Operation | None:
    """In a loss that is written by hand."""
    for step in scoring.between if scoring.heads and not scoring.losses else ():
        axis, shape = step.args[1] if step.args[1:] else step.kwargs.get("dim"), step.outputs[0].shape
        if "softmax" in step.name and type(axis) is int and shape[-1] == scoring.classes != shape[axis]:
            return step
    return None


def second_division(scoring: Scoring) -> int | None:
    """The number of labels, with or without their padding, if a loss that is a mean is divided by it."""
    total, loss = scoring.total, scoring.loss
    if "div" not in total.name or loss not in total.parents or reduction_in(loss.kwargs) != "mean":
        return None
    divisor = total.args[-1]
    is_counted = divisor.numel() == 1 if isinstance(divisor, torch.Tensor) else divisor > MOST_ACCUMULATED
    if not (is_counted and scoring.labels and len(labels := scoring.taught())) or loss.outputs[0].dim():
        return None
    ends = torch.cat([each[..., -1:].flatten() for each in scoring.labels])
    counts = {len(labels), *(int((labels != pad).sum()) for pad in (labels.mode().values, ends.mode().values))}
    return int(divisor) if divisor > 1 and float(divisor) in counts else None


def diluted_mean(scoring: Scoring) -> Operation | None:
    """A mean over all positions, of losses that are 0 wherever a label does not count."""
    if len(scoring.labels) != 1:
        return None
    means = scoring.total.ancestors(lambda op: op.index > scoring.heads[0].index)
    for mean in (op for op in means if op.name == "mean" and op.args and not op.outputs[0].dim()):
        losses = mean.args[0].detach()
        if 1 < len(scoring.taught()) == losses.count_nonzero() < losses.numel() <= scoring.labels[0].numel():
            return mean
    return None
