"""Follows each weight's gradient from the backward pass, through any clipping, to the update."""

import time
from types import FrameType

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..operations import Location, caller
from .run import Backward, Clip, Run, Update


class Gradients:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.used: set[Tensor] = set()  # weights whose gradient has served an update, and was not seen cleared since
        self.pending: set[Tensor] = set()  # reached since the last update
        self.latest_leaves: set[Tensor] = set()
        self.totals: dict[Tensor, float] = {}  # of each weight's values, at the latest backward pass that reached it
        self.scaler: torch.amp.GradScaler | None = None  # that has scaled them, and not yet unscaled them

    @property
    def were_applied_by_hand(self) -> bool:
        return not self.run.optimizers and any(not weight.equal(self.run.start[weight]) for weight in self.pending)

    def weights_among(self, leaves: set[Tensor]) -> set[Tensor]:
        """A backward pass in two stages also ends in an activation, which is no parameter, and is new in each step."""
        held = self.run.held
        if not any(isinstance(weight, nn.Parameter) for weight in held):
            return leaves
        earlier, self.latest_leaves = self.latest_leaves, leaves
        return {leaf for leaf in leaves if isinstance(leaf, nn.Parameter) or leaf in held or leaf in earlier}

    def note_backward(self, reached: set[Tensor]) -> bool:
        """Whether those of the pass before were cleared, although no weight has moved since."""
        totals = {weight: float(weight.detach().float().sum()) for weight in reached}
        moved = {weight for weight, total in totals.items() if self.totals.get(weight, total) != total}
        self.totals |= totals
        self.run.moved |= moved
        self.used = set(filter(_has_gradient, self.used))
        wasted = bool(self.pending & reached) and not moved and not any(map(_has_gradient, self.pending))
        self.pending |= reached
        self.run.start |= {weight: weight.detach().clone() for weight in reached if weight not in self.run.start}
        return wasted

    def note_clipping(self, frame: FrameType) -> None:
        limit = frame.f_locals.get("max_norm", frame.f_locals.get("clip_value", 0))
        has_gradients = any(map(_has_gradient, self.pending))
        self.run.events.append(Clip(caller(frame), has_gradients, float(limit), self.scaler))

    def note_update(self, optimizer: Optimizer | None, location: Location | None) -> None:
        groups = optimizer.param_groups if optimizer else []
        held = {weight for group in groups for weight in group["params"]} if optimizer else set(self.pending)
        run, has_gradients = self.run, optimizer is None or any(map(_has_gradient, held))
        rates = tuple(float(group["lr"]) for group in groups if group.get("lr") is not None)
        last = next((event for event in reversed(run.events) if not isinstance(event, Clip)), None)
        is_stale = has_gradients and isinstance(last, Backward) and bool(held & self.used & self.pending)
        if not (isinstance(last, Update) and last.weights != held):  # several optimizers make one step
            run.step_times.append(time.monotonic())
        run.events.append(Update(location, held, has_gradients, is_stale, rates, optimizer))
        self.used |= set(filter(_has_gradient, held))
        self.pending -= held


def _has_gradient(weight: Tensor) -> bool:
    return weight.grad is not None and bool(weight.grad.to_dense().any())
