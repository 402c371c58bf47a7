"""`minillm.check`: runs the laws on any causal language model. Start in laws/."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from ..probe.adapter import Adapter
from .laws import LAWS
from .report import Report
from .subject import Subject


def check(model: nn.Module | Adapter) -> Report:
    """Test a model against every law. Its weights, buffers, gradients, mode and the random state are left alone."""
    with Subject(model).held() as subject:
        results = tuple(law.judge(subject) for law in LAWS.values())
        return Report(type(subject.module).__name__, str(subject.profile), results)


@contextmanager
def examine(
    model: nn.Module | Adapter, training: bool = False, shaken: bool = False, gain: float = 1, float64: bool = False
) -> Iterator[Subject]:
    """The model as the laws see it, to repeat a failure by hand."""
    with Subject(model).held() as subject:
        subject.set(training, shaken, gain, float64)
        yield subject
