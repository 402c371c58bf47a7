"""The process in which `minillm check train.py` runs the script. It ends by writing a report or a refusal.

The script has the main thread. When enough has been seen it is halted for good, and another thread checks its model.
"""

import inspect
import multiprocessing
import os
import pickle
import sys
import threading
import time
import traceback
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import NoReturn
from unittest.mock import patch

import torch

from ..errors import InputError
from ..probe.adapter import Adapter
from ..probe.crash import Crash, one_line
from ..probe.loading import Training, classes_in
from ..probe.script.fence import allow_writing_only_in
from ..probe.script.hurry import WithoutGpu, evaluations_shortened
from ..probe.script.redirection import cache_folders, files_kept
from ..probe.script.source import Statement, module_for, place_of, statements_of, trains_another_model
from ..probe.script.watcher import Watcher
from ..probe.state import seed_everything
from ..report import Report
from . import check
from .trained import check_runs, free_generate, outermost, owners_of

GRACE = 2  # seconds for the script to reach a moment at which it can be halted


class Script:
    def __init__(self, path: Path, scratch: Path, seconds: float) -> None:
        self.path, self.scratch, self.seconds = path, scratch, seconds
        self.limit, self.halted = time.monotonic() + seconds, threading.Event()
        self.watcher = Watcher(self._enough)
        self.statements, self.done = list[Statement](), 0
        self.error: str | None = None  # the first
        self.has_ended = False
        self.names = vars(module_for(path.resolve(), "__main__"))
        self.stay_on_cpu = nullcontext() if torch.accelerator.is_available() else WithoutGpu()

    def run(self) -> None:
        """A notebook carries on after an error, as its author would."""
        self.statements = statements_of(self.path.resolve())
        for statement in self.statements:
            self.done, events = self.done + 1, len(self.watcher.run.events)
            self.watcher.may_be_another_model = True
            try:
                exec(statement.code, self.names)
            except Training:
                self.watcher.restart()
            except (Exception, SystemExit) as error:
                if not (isinstance(error, SystemExit) and not error.code):
                    self.error = self.error or f"{place_of(error, self.path)}: it raised {one_line(error)}"
                    if len(self.watcher.run.events) > events:
                        self.watcher.run.crash = Crash(error)
                if self.path.suffix != ".ipynb" and len(self.watcher.runs) == 1:
                    return
            if self.watcher.run.steps > 1 and self._trains_again():
                self.watcher.restart()
            elif self.watcher.has_cut_an_epoch:  # what follows is meant for a trained model
                return
        self.watcher.run.is_complete = True

    def _trains_again(self) -> bool:
        return trains_another_model(self.statements, self.done)

    def _enough(self) -> None:
        if time.monotonic() < self.limit and self.watcher.run.steps and self._trains_again():
            raise Training
        self.halt()

    def halt(self) -> NoReturn:
        self.watcher.is_busy = True
        self.halted.set()
        while True:
            time.sleep(3600)

    def wait_and_report(self) -> NoReturn:
        while not self.halted.wait(0.05):
            if time.monotonic() > self.limit:
                self.watcher.deadline = 0
            is_stuck = time.monotonic() > self.watcher.deadline + GRACE > GRACE and not self._trains_again()
            if is_stuck or time.monotonic() > self.limit + GRACE:  # busy with something else than torch
                break
        self.limit = self.watcher.deadline = 0  # it halts at its next operation
        try:
            with self.stay_on_cpu:
                outcome: Report | InputError = self._report()
        except InputError as error:
            outcome = error
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        (self.scratch / "outcome").write_bytes(pickle.dumps(outcome))
        for process in multiprocessing.active_children():
            process.kill()
        os._exit(0)

    def _report(self) -> Report:
        built = list(self.watcher.built)
        runs = [run for run in self.watcher.runs if run.events and owners_of(run, built)]
        if runs:
            return check_runs(runs, built, self.names)
        if any(run.steps for run in self.watcher.runs):
            raise InputError(f"{self.path} trains tensors that belong to no nn.Module, so there is no model to check")
        if not self.has_ended:
            advice = "make it smaller with its own arguments, after --, or raise --time-limit"
            raise InputError(f"{self.path}: no training step within the limit of {self.seconds:g} seconds; {advice}")
        models = [model for model in outermost(built) if next(model.parameters(), None) is not None]
        if self.error and (self.path.suffix != ".ipynb" or self.watcher.run.optimizers or not models):
            raise InputError(self.error)
        if not models:
            raise InputError(self._choices())
        model = max(reversed(models), key=lambda model: sum(weight.numel() for weight in model.parameters()))
        report = check(Adapter(model, generate=free_generate(model, self.names)))
        return replace(report, inferred=f"nothing trains, so this is the largest model built; {report.inferred}")

    def _choices(self) -> str:
        calls = []
        for name in classes_in(self.names):
            parameters = inspect.signature(self.names[name]).parameters.values()
            needed = [f"{p.name}=..." for p in parameters if p.default is p.empty and not str(p).startswith("*")]
            calls.append(f'\n  minillm check "{self.path}:{name}({", ".join(needed)})"')
        return f"{self.path} trains nothing and builds no model" + (
            f". Name one:{''.join(calls[::-1])}" if calls else ""
        )


def main(scratch: str, seconds: str, file: str, *arguments: str) -> NoReturn:
    path, sys.argv = Path(file), [file, *arguments]
    script = Script(path, Path(scratch), float(seconds))
    with suppress(ImportError):
        import numpy.random  # noqa: F401 (so that it is seeded too)
    seed_everything(0, torch.device("cpu"))
    with ExitStack() as stack:
        stack.enter_context(files_kept(Path(scratch), path, Path.cwd()))
        allow_writing_only_in([Path(scratch), *cache_folders(path, Path.cwd())])
        threading.Thread(target=script.wait_and_report, daemon=True).start()
        for name in WithoutGpu.IDLE if isinstance(script.stay_on_cpu, WithoutGpu) else ():
            stack.enter_context(patch.object(torch.cuda, name, lambda *_, **__: None))
        for manager in (script.stay_on_cpu, evaluations_shortened(), script.watcher.watching()):
            stack.enter_context(manager)
        try:
            script.run()
        except (InputError, SyntaxError) as error:
            script.error = f"{path}: {error}"
        script.has_ended = True
        script.halt()
