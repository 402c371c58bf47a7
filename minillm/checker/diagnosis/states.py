"""Follows a recurrent state from one batch into the next."""

from itertools import pairwise

from ...probe.graph import RECURRENT, is_carried, state_given
from ...probe.operations import Operation
from ...probe.script.alignment import Alignment
from ...probe.script.run import Batch, Run


def _first_recurrence(batch: Batch) -> Operation | None:
    return next((operation for operation in batch.operations if operation.name in RECURRENT), None)


def carrier(before: Batch, after: Batch) -> Operation | None:
    """The recurrent layer that starts a batch from the state in which the batch before ended."""
    ends = [x for operation in before.operations if operation.name in RECURRENT for x in operation.outputs]
    first = _first_recurrence(after)
    return first if first and is_carried(state_given(first.args), ends) else None


def stuck_state(run: Run) -> Operation | None:
    """A recurrent layer that gets the very same tensor in batches that follow on. New zeros may be meant."""
    firsts = list(map(_first_recurrence, run.batches))
    if len(firsts) < 3 or not all(firsts) or len(run.alignments) != len(firsts):
        return None
    states = [state_given(op.args) for op in firsts if op]
    is_stuck = len({state.data_ptr() for state in states}) == 1 and not (states[0].any() or states[0].requires_grad)
    follows = all(a.ids.shape == b.ids.shape and continues(a, b) for a, b in pairwise(run.alignments))
    return firsts[0] if is_stuck and follows and len(run.alignments[0].ids[:, 0].unique()) > 1 else None


def continues(before: Alignment, after: Alignment) -> bool:
    """Whether each row starts with the token that was last predicted."""
    if before.ids.shape != after.ids.shape:
        return True
    return bool((before.labels[:, -1] == after.ids[:, 0]).float().mean() > 0.5)
