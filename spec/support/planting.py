"""Compares anybody's module with a formula, without knowing which of its weights is which.

Each weight is overwritten with numbers that follow from its shape alone. A matrix repeats one symmetric tile, as large
as a head, so it reads the same transposed, fused with others, or cut into heads or gates. Equal weights could hide one
that stands in for another, so the lessons also count the weights, and demand a gradient for every one.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import product

import torch

from .expect import assert_close
from .storage import storage_of

GRU_TILE = 5
WITH_NORMS = 3e-3  # a tolerance that leaves room for another epsilon


@dataclass(frozen=True)
class Planted:
    """Called with a shape, it gives the weight of that shape. V and P must differ, and be no multiples of the tile."""

    E: int
    H: int = 1  # heads, or a GRU's hidden width
    V: int = 0
    P: int = 0
    L: int = 0
    recurrent: bool = False
    seed: int = field(default_factory=lambda: int(torch.randint(10**6, ())), repr=False)
    # What correct code may do either way.
    stride: int = field(default=1, repr=False)  # between a head's features, in a fused matrix for q, k and v
    gain_offset: int = field(default=0, repr=False)  # a norm may store its gain less 1
    gate_signs: tuple = field(default=(1, 1), repr=False)  # a GRU's gate may say how much to keep, or to replace

    def conventions(self):
        if self.recurrent:
            return [replace(self, gate_signs=signs) for signs in product((1, -1), repeat=2)]
        return [replace(self, stride=s, gain_offset=g) for s, g in product((1, 3, 3 * self.H), (0, 1))]

    @property
    def D(self):
        return GRU_TILE if self.recurrent else self.E // self.H

    @cached_property
    def numbers(self):
        """All that is planted: the tile, a vector, and a table for the tokens and one for the positions."""
        draw = partial(torch.randn, generator=torch.Generator().manual_seed(self.seed), dtype=torch.float64)
        # If one direction of the tile stood out, it would soon drown the input, and with it any mistake.
        turn, stretch = torch.linalg.qr(draw(self.D, self.D)).Q, torch.linspace(0.5, 0.9, self.D)
        square = turn * stretch * (-1) ** torch.arange(self.D) @ turn.T
        numbers = [square, draw(self.D), draw(self.V, self.D + 1), draw(self.P, self.D + 1)]
        return [tensor.requires_grad_() for tensor in numbers]

    def __call__(self, *shape):
        (square, line, tokens, positions), D = self.numbers, self.D
        vector = 0.7 * line.sign() + 0.3 * line.tanh()  # away from zero, which would silence a feature
        if self.recurrent:  # a diagonal commutes with the reset gate, and no bias is the same as one or as two
            tile, vector = 0.5 * vector.diag(), 0 * vector
        else:
            tile = (square + square.T) / (2 * self.H)
        axes = list(zip(shape, torch.meshgrid([torch.arange(size) for size in shape], indexing="ij"), strict=True))
        tiled = [place // (self.stride if size == 3 * self.E else 1) % D for size, place in axes if size % D == 0]
        for size, place in axes:
            if size in (self.V, self.P):  # the last column is for a bias
                return (tokens if size == self.V else positions)[place, tiled[0] if tiled else D]
        if not tiled:
            return torch.zeros(shape, dtype=torch.float64)
        return tile[tiled[-2], tiled[-1]] if len(tiled) > 1 else vector[tiled[0]]


@torch.no_grad()
def plant(module, storage, w):
    for each in storage:
        each.weight.copy_(each.holding(w).float())
    module.planted = w


def on_cpu(inputs):
    return [x.cpu().double() if x.is_floating_point() else x.cpu() for x in inputs]


def in_the_form_of(saw, should_be):
    """Log-probabilities are logits too: they give the same loss and the same choices."""
    is_normalised = saw.is_floating_point() and saw.detach().logsumexp(-1).abs().max() < 1e-4
    return should_be.log_softmax(-1) if is_normalised else should_be


def assert_computes(module, formula, w, *inputs, within=1e-4):
    """With planted weights, the module gives `formula(w, *inputs)`. Returns w, in the module's own conventions."""
    __tracebackhide__ = True
    storage = storage_of(module, inputs)

    def compare(w):
        plant(module, storage, w)
        saw = module(*inputs)
        with torch.no_grad():
            assert_close(saw, in_the_form_of(saw, formula(w, *on_cpu(inputs))), within)

    for convention in w.conventions():
        try:
            compare(convention)
        except AssertionError:
            continue
        return convention
    compare(w)  # fails, in the usual conventions
    raise AssertionError("saw different results for the same input, should be one")


def assert_learns_like(module, formula, w, *inputs):
    """In training every weight gets a gradient, and that gradient is the formula's, as is the input's."""
    __tracebackhide__ = True
    module.train()(*(x[:, :2].contiguous() for x in inputs))  # an earlier call must leave nothing behind
    idle = _idle_weights(module, inputs)
    assert not idle, f"saw no gradient in all or part of {', '.join(idle[:4])}, should reach every weight"
    storage = storage_of(module, inputs)
    w = assert_computes(module, formula, w, *inputs, within=WITH_NORMS)
    floats = [x.requires_grad_() for x in inputs if x.is_floating_point()]
    weights = list(module.parameters())
    saw = module(*(x.clone() for x in inputs))
    should_be, direction = in_the_form_of(saw, formula(w, *on_cpu(inputs))), torch.randn(saw.shape) / saw.numel() ** 0.5

    by_module = _gradients((saw.cpu() * direction).sum(), floats + weights)
    # A planted number stands in many places, and its gradient is the sum of theirs.
    places = zip(storage, on_cpu(by_module[len(floats) :]), strict=True)
    by_number = _gradients(sum((each.holding(w) * gradient).sum() for each, gradient in places), w.numbers)
    by_formula = _gradients((should_be * direction).sum(), floats + w.numbers)

    for index, pair in enumerate(zip([*by_module[: len(floats)], *by_number], by_formula, strict=True)):
        assert_close(*pair, WITH_NORMS, of="the input's gradient" if index < len(floats) else "a weight's gradient")


def _gradients(total, tensors):
    return torch.autograd.grad(total, tensors, allow_unused=True, materialize_grads=True, retain_graph=True)


def _idle_weights(module, inputs):
    """ReLU silences half of its units at random, so a weight is idle only if it stays so under many draws."""
    idle = {name: torch.ones(weight.shape, dtype=torch.bool) for name, weight in module.named_parameters()}
    module.planted = None
    for _ in range(40):
        for weight in module.parameters():
            weight.detach().copy_(0.4 * torch.randn(weight.shape))
            weight.grad = None
        output = module(*inputs)
        if output.requires_grad:
            (output.cpu() * torch.randn(output.shape)).sum().backward()
        for name, weight in module.named_parameters():
            if weight.grad is not None:
                idle[name] &= weight.grad.cpu().to_dense() == 0
        if not any(mask.any() for mask in idle.values()):
            break
    return [name for name, mask in idle.items() if mask.any()]
