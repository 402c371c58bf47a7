"""Collects what runs between two backward passes: each operation, and each call of a module's method."""

import sys
from collections.abc import Container
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from ..operations import Recording
from .alignment import alignments
from .invocations import Invocation
from .run import Batch
from .scoring import Scoring
from .variables import tensors_from


class ForwardPass:
    def __init__(self) -> None:
        self.running: list[tuple[FrameType, Invocation]] = []  # outermost first; these may outlast a backward pass
        self.forget()

    def forget(self) -> None:
        self.recording, self.invocations = Recording(torch.empty(0), values=False), list[Invocation]()

    @property
    def is_in_forward(self) -> bool:
        return any(each.method == "forward" for _, each in self.running)

    def note_call(self, frame: FrameType) -> None:
        parent = self.running[-1][1] if self.running else None
        if parent and frame.f_code.co_name == "forward":
            self.running[0][1].runs_layers = True
        is_wanted = not parent or parent.records_gradients
        if is_wanted and (begun := Invocation.of(frame, parent, len(self.recording.operations))):
            self.running.append((frame, begun))
            if begun.records_gradients:
                self.invocations.append(begun)

    def note_return(self, frame: FrameType, result: Any) -> Invocation | None:
        """The call that ends, if it was noted."""
        if not self.running or self.running[-1][0] is not frame:
            return None
        _, ended = self.running.pop()
        ended.output, ended.end, ended.has_returned = result, len(self.recording.operations), True
        return ended

    def calls_among(self, nodes: Container) -> list[Invocation]:
        """Those whose results are behind a loss. A method that trains the model itself is no parent of theirs."""
        found = [each for each in self.invocations if any(x.grad_fn in nodes for x in each.outputs)]
        for each in found:
            if each.parent and not each.parent.has_returned:
                each.parent = None
        return found

    def as_batch(self, loss: Tensor, calls: list[Invocation], rounds: dict[str, int]) -> Batch | None:
        """None if the loss was not recorded."""
        if not (root := self.recording.makers.get(id(loss))):
            return None
        operations, scoring = self.recording.operations, Scoring.of(root)
        ways = list(alignments(scoring, operations, calls))
        return Batch(operations, calls, scoring, ways, tensors_from(sys._getframe()), dict(rounds))
