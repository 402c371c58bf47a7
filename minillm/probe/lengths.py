"""Which lengths a model takes, and roughly what each costs."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

from . import guesses
from .operations import REARRANGING, Operation


def declared_lengths(model: nn.Module) -> list[int]:
    """The sizes that the model, or its config, names like a context length. Longest first."""
    configs = [getattr(model, name, None) for name in guesses.CONFIGS]
    found = set()
    for holder in (*configs, *model.modules()):
        for name, value in (holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})).items():
            if type(value) is int and 1 < value <= guesses.LONGEST_INPUT and guesses.CONTEXT.fullmatch(str(name)):
                found.add(value)
    return sorted(found, reverse=True)


@dataclass(frozen=True)
class Cost:
    """A guess at the seconds for one row. It stands in for a clock, so that a slow machine gives the same verdicts."""

    fixed: float
    linear: float
    square: float

    def __call__(self, length: int) -> float:
        return self.fixed + self.linear * length + self.square * length**2

    @classmethod
    def of(cls, weights: int, length: int, once: list[Operation], twice: list[Operation]) -> Cost:
        """From the operations of one row at `length` and, if the model takes it, at twice that."""
        loop = max(len(twice) - len(once), 0) / length  # a recurrence written in Python
        loop += 8 * sum(op.name in ("gru", "lstm", "rnn_tanh", "rnn_relu") for op in once)
        results = [output for op in once if op.name not in REARRANGING for output in op.outputs]
        numbers = sum(result.numel() for result in results) / length
        squares = sum(result.numel() for result in results if result.shape.count(length) > 1) / length**2
        squares += 4 * sum("attention" in op.name for op in once)  # a fused kernel hides its scores
        fixed = 3e-4 + 1e-5 * len(once) + 4e-10 * weights
        a_weight = 1.5e-10 if loop else 3e-11  # a recurrence reads them all anew for each token
        return cls(fixed, 1e-5 * (loop + 1) + a_weight * weights + 1e-9 * numbers, 1.5e-9 * squares)


def longest_taken(takes: Callable[[int], bool], known: int, hints: list[int], limit: int) -> int:
    """The longest length up to `limit` that the model takes, given that it takes `known`."""
    low = next((hint for hint in hints if known < hint <= limit and takes(hint)), known)
    step = next((step for step in (1, known, low) if low + step <= limit and takes(low + step)), None)
    if step is None:  # more than 1 for a model that works in chunks
        return low
    high = (limit - low) // step
    if takes(low + high * step):
        return low + high * step
    good = 1
    while high - good > 1:
        middle = min(2 * good, (good + high) // 2)
        good, high = (middle, high) if takes(low + middle * step) else (good, middle)
    return low + good * step
