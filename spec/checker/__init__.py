"""Runs the laws of test_11_laws.py on any causal language model."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from torch import nn

from minillm.probe.adapter import Adapter

from .report import Report, Result
from .subject import Subject
from .verdicts import LAWS

__all__ = ["Adapter", "Report", "Result", "check", "examine"]


def check(model: nn.Module | Adapter) -> Report:
    """Test a model against every law. Its weights, buffers, gradients, mode and the random state are left alone."""
    import_module("..test_11_laws", __name__)  # fills LAWS
    with Subject(model).held() as subject:
        results = tuple(law.judge(subject) for law in LAWS.values())
        return Report(type(subject.module).__name__, str(subject.profile), results)


@contextmanager
def examine(model: nn.Module | Adapter, **setting: Any) -> Iterator[Subject]:
    """The model as the laws see it, to repeat a failure by hand. `setting` is passed to `Subject.set`."""
    with Subject(model).held() as subject:
        subject.set(**setting)
        yield subject
