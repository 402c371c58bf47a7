"""Compares the span that a scheduler was given with how often the script steps it."""

import ast
import re
from collections.abc import Sized
from dataclasses import dataclass

from torch.optim.lr_scheduler import LRScheduler

from ...probe import guesses
from ...probe.script.editing import assigned_in
from ...probe.script.run import Run, Update
from ...probe.script.texts import training_loops
from ...probe.script.variables import defined_at, lines_matching

NEGLIGIBLE = 1e-3  # of the rate that a run starts with, or should reach


@dataclass(frozen=True)
class Schedule:
    name: str
    scheduler: LRScheduler
    run: Run

    @property
    def location(self) -> str | None:
        return defined_at(self.name)

    @property
    def is_forgotten(self) -> bool:
        """It may be stepped under another name, in a branch that was not reached."""
        may_be_stepped = lines_matching(rf"(sched\w*|{re.escape(self.name)})\.step\(")
        return self.scheduler.last_epoch == 0 and "." not in self.name and not may_be_stepped

    def wrong_unit(self) -> str | None:
        run, scheduler = self.run, self.scheduler
        counts = {n for path, n in run.variables.items() if type(n) is int and guesses.EPOCHS.fullmatch(path)}
        if len(counts) != 1 or run.loader is None or not isinstance(run.loader.dataset, Sized):
            return None
        epochs, batches = counts.pop(), len(run.loader)
        if batches < 4 or epochs < 2:
            return None
        span = getattr(scheduler, "T_max", None) or getattr(scheduler, "total_steps", None)
        if scheduler.last_epoch >= run.steps:
            decay = getattr(scheduler, "gamma", 1) ** (batches // getattr(scheduler, "step_size", 1))
            if span == epochs or (decay < NEGLIGIBLE and not hasattr(scheduler, "milestones")):
                return f"`{self.name}` is stepped at every batch, so it runs its course within the first epochs"
        elif 0 < 2 * scheduler.last_epoch <= run.steps + 1 and span == epochs * batches:
            return f"`{self.name}` spans {span:,} batches, but is stepped only once an epoch"
        return None


def in_use(run: Run) -> list[Schedule]:
    """Each under its shortest name."""
    optimizers = [update.optimizer for update in run.of_kind(Update)]
    found = {value: path for path, value in reversed(run.variables.items()) if isinstance(value, LRScheduler)}
    return [Schedule(path, each, run) for each, path in found.items() if each.optimizer in optimizers]


def rate_of_a_constant(numbers: set[str]) -> str | None:
    """Where a training loop asks a function for its learning rate, given only `numbers` that it never changes."""
    for file, loop in training_loops():
        for node in ast.walk(loop):
            match node:
                case ast.Assign([target], ast.Call(ast.Name(name), [_, *_]) as call):
                    given = {ast.unparse(each) for each in [*call.args, *(named.value for named in call.keywords)]}
                    is_a_rate = guesses.RATE.fullmatch(ast.unparse(target)) and lines_matching(rf"def {name}\(")
                    if is_a_rate and given <= numbers - set(assigned_in(loop)):
                        return f"{file}:{node.lineno}"
    return None
