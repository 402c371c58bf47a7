"""How a module stores its weights: a matrix may be kept flat, and a gain as its logarithm.

One call shows what is done to each vector before it meets the input. Planting then works backwards from that.
"""

from dataclasses import dataclass
from functools import reduce

import torch

from minillm.probe.operations import Recording, base_of

CUTTING = {"getitem", "split", "chunk", "narrow"}
SHAPING = {"view", "reshape", "unflatten"}
BENDING = {"exp", "exp2", "softplus", "sigmoid", "square", "pow", "abs"}


@dataclass
class Storage:
    weight: torch.Tensor
    views: list  # of a vector: its pieces, in the shapes in which they are used
    steps: list  # the operations that turn it into a positive gain, if any do

    def holding(self, w):
        """The values under which the module uses w's numbers. A gradient passes to those."""
        values = w(*self.weight.shape or (1,)).flatten()
        for view in self.views:
            offset = view.storage_offset() - self.weight.storage_offset()
            places = torch.arange(len(values)).as_strided(view.shape, view.stride(), offset)
            values = values.index_put((places,), w(*view.shape))
        values = values.view(self.weight.shape)
        return self._solved_for(1 + values) if self.steps else values  # as under `gain_offset`, which is positive

    def _solved_for(self, gain):
        """By Newton's method. Its last step gives the derivative too."""
        stored = torch.ones_like(gain)
        for _ in range(20):
            stored = stored.detach().requires_grad_()
            with torch.enable_grad():
                used = reduce(lambda x, step: step.again(lambda _: x), self.steps, stored)
                [slope] = torch.autograd.grad(used.sum(), stored)
            stored = stored.detach() + (gain - used.detach()) / slope
        return stored


def storage_of(module, inputs):
    """For each of its parameters."""
    weights = list(module.parameters())
    with torch.no_grad(), Recording(inputs[0], values=False) as recording:
        module(*(x.clone() for x in inputs))
    taken = [op for op in recording.operations if op.name in CUTTING | SHAPING and op.args and _is_a_vector(op.args[0])]
    unary = [(op, given[0]) for op in recording.operations if len(given := op.inputs) == 1]
    return [Storage(w, _views(w, taken), _steps(w, unary)) if _is_a_vector(w) else Storage(w, [], []) for w in weights]


def _is_a_vector(x):
    return x.squeeze().dim() == 1


def _views(weight, taken):
    return [x for op in taken for x in op.outputs if base_of(x) is weight and x.numel() > 1]


def _steps(weight, unary):
    steps, latest = [], weight
    for operation, given in unary:
        if given is latest and operation.outputs[0].shape == weight.shape:
            steps, latest = [*steps, operation], operation.outputs[0]
    return steps if any(step.name in BENDING for step in steps) else []
