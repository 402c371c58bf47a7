"""`minillm.check`: runs the laws on any causal language model. Start in laws/."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from torch import nn

from ..probe.adapter import Adapter
from ..probe.crash import Crash
from ..report import Report
from .anatomy import describe
from .law import NotChecked
from .laws import LAWS
from .subject import Subject


def check(model: nn.Module | Adapter) -> Report:
    """Test a model against every law. Its weights, buffers, gradients, mode and the random state are left alone."""
    return judged(Subject(model))


def judged(subject: Subject) -> Report:
    with subject.held():
        results = tuple(law.judge(subject) for law in LAWS.values())
        description = ""
        with suppress(Crash, NotChecked):  # a law has said so
            description = describe(subject)
        return Report(type(subject.module).__name__, str(subject.profile), results, description)


@contextmanager
def examine(
    model: nn.Module | Adapter, training: bool = False, shaken: bool = False, gain: float = 1, float64: bool = False
) -> Iterator[Subject]:
    """The model as the laws see it, to repeat a failure by hand."""
    with Subject(model).held() as subject:
        subject.set(training, shaken, gain, float64)
        yield subject
