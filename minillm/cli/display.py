"""Progress, on stderr: a bar on a terminal, and a line a round anywhere else."""

import math
import sys
from collections.abc import Iterator
from typing import Any

import rich.progress
from rich.console import Console

from ..data import Examples
from ..jobs.kind import Kind
from ..jobs.kinds import kind_of
from ..metrics import Score
from ..recipes import Recipe
from ..training import Progress, training_steps
from ..training.processes import rank
from ..training.schedule import Schedule


def note(message: str) -> None:
    if rank() == 0:
        print(message, file=sys.stderr)


def train_visibly(model: Any, data: Examples, held_out: Examples, recipe: Recipe, seed: int) -> list[dict[str, Any]]:
    """`training.train`, with its progress shown."""
    progress = Progress(seed)
    for _ in shown(training_steps(model, data, held_out, recipe, progress), progress, kind_of(model)):
        pass
    return progress.history


def shown(steps: Iterator[Schedule], progress: Progress, kind: Kind, notes: tuple[str, ...] = ()) -> Iterator[Schedule]:
    """Passes the steps on. The bar has no end until the run has decided on one."""
    columns = rich.progress.BarColumn(20), rich.progress.TimeElapsedColumn(), "{task.description}"
    live = sys.stderr.isatty() and rank() == 0
    console, latest = Console(stderr=True, quiet=not live), ""
    with rich.progress.Progress(*columns, console=console, transient=True, disable=not live) as bar:
        task = bar.add_task("", total=None)
        for schedule in steps:
            if not progress.losses:  # a round has just ended
                for line in notes:  # not sooner, so that a run that cannot start gets a single line
                    note(line)
                notes = ()
                latest = f": {kind.headline(Score(**progress.history[-1]['held_out']))}"
                if not live:
                    note(f"step {progress.step}{latest}")
            total = schedule.end if math.isfinite(schedule.end) else None
            bar.update(task, completed=progress.step, total=total, description=f"step {progress.step}{latest}")
            yield schedule
