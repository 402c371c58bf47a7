"""Reads, from one recorded batch, what a loop over the tokens passes from step to step."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise, starmap

from torch import nn

from ...probe.graph import RECURRENT, state_given
from ...probe.operations import REARRANGING, Operation, base_of
from ...probe.script.run import Batch

FEWEST_STEPS = 3
_FOR_EACH_POSITION = REARRANGING | {"embedding", "linear", "relu", "tanh", "gelu", "layer_norm", "index_select"}
_FOR_EACH_POSITION |= {"pack_padded_sequence", "pad_packed_sequence"}


def _repeated(operations: Iterable[Operation]) -> list[list[Operation]]:
    """Those that one line runs again and again, in one module and with the same weights."""
    groups = defaultdict(list)
    for operation in operations:
        weights = (id(x) for x in operation.inputs if isinstance(x, nn.Parameter))
        groups[operation.location, operation.module, next(weights, None)].append(operation)
    return [group for group in groups.values() if len(group) >= FEWEST_STEPS]


def _single_steps(batch: Batch) -> list[list[Operation]]:
    """A layer may also be run on one whole text after another."""
    recurrent = (op for op in batch.operations if op.name in RECURRENT and op.outputs[0].requires_grad)
    return _repeated(op for op in recurrent if op.outputs[0].numel() <= state_given(op.args).numel())


def has_a_loop(batch: Batch) -> bool:
    return bool(_single_steps(batch))


def stateless(batch: Batch) -> Operation | None:
    """A token that was picked from the step before is no state."""

    def follows(first: Operation, second: Operation) -> bool:
        return first in second.ancestors(lambda op: op.index >= first.index and op.name not in ("embedding", "one_hot"))

    return next((steps[1] for steps in _single_steps(batch) if not any(starmap(follows, pairwise(steps)))), None)


def stepped_in_both_directions(batch: Batch) -> Operation | None:
    firsts = (steps[0] for steps in _single_steps(batch))
    return next((op for op in firsts if _is_bidirectional(op) and op.outputs[0].dim() == 3), None)


def only_recurs_forwards(batch: Batch) -> bool:
    """Whether one-way recurrent layers are all that joins two positions on the way to the logits."""
    steps = {op for head in batch.scoring.heads for op in head.ancestors(lambda op: op.outputs[0].requires_grad)}
    others = [op for op in steps if op.name not in _FOR_EACH_POSITION]
    return bool(others) and all(op.name in RECURRENT and not _is_bidirectional(op) for op in others)


def _is_bidirectional(layer: Operation) -> bool:
    """Its flags are for biases, training and both directions, in that order. A cell has none."""
    return [each for each in layer.args if isinstance(each, bool)][2:3] == [True]


def stuck_input(batch: Batch) -> Operation | None:
    """An untrained decoder may pick one token again and again, but each is then a new tensor."""

    def is_the_same(first: Operation, second: Operation) -> bool:
        old, new = first.args[0], second.args[0]
        return base_of(old) is base_of(new) and old.storage_offset() == new.storage_offset() and not new._version

    heads = batch.scoring.heads
    lookups = [op for op in batch.lookups if heads and heads[0].index < op.index < heads[-1].index]
    is_stuck = len(lookups) >= FEWEST_STEPS - 1 and all(starmap(is_the_same, pairwise(lookups)))
    return lookups[0] if is_stuck else None


def fixed_attention(batch: Batch) -> Operation | None:
    after_the_heads = set(batch.scoring.between)
    for steps in _repeated(op for op in batch.operations if op.name == "softmax" and op not in after_the_heads):
        weights = [step.outputs[0].detach() for step in steps]
        is_fixed = all(a.shape == b.shape and a.allclose(b, rtol=1e-5, atol=1e-9) for a, b in pairwise(weights))
        varies = weights[0].max() - weights[0][weights[0] > 0].min() > 1e-4  # fresh weights may make all scores equal
        if is_fixed and varies and steps[0].outputs[0].requires_grad:
            return steps[0]
    return None
