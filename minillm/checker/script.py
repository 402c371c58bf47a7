"""The process in which `minillm check train.py` runs the script. It ends by writing a report or a refusal.

The script has the main thread. When enough has been seen it is halted for good, and another thread checks its model.
"""

import inspect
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
from ..probe.script.run import Run
from ..probe.script.source import Statement, module_for, place_of, statements_of, trains_another_model
from ..probe.script.watcher import Watcher
from ..probe.state import seed_everything
from ..report import Report
from . import check
from .trained import check_run, free_generate, outermost

GRACE = 2  # seconds for the script to reach a moment at which it can be halted


class Script:
    def __init__(self, path: Path, scratch: Path, seconds: float) -> None:
        self.path, self.scratch, self.seconds = path, scratch, seconds
        self.limit, self.halted = time.monotonic() + seconds, threading.Event()
        self.watcher, self.earlier = Watcher(self._enough), list[Run]()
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
            try:
                exec(statement.code, self.names)
            except Training:
                self.earlier.append(self.watcher.run)
                self.watcher.restart()
            except (Exception, SystemExit) as error:
                if not (isinstance(error, SystemExit) and not error.code):
                    self.error = self.error or f"{place_of(error, self.path)}: it raised {one_line(error)}"
                    if len(self.watcher.run.events) > events:
                        self.watcher.run.crash = Crash(error)
                if self.path.suffix != ".ipynb" and not self.earlier:
                    return
            if self.watcher.run.steps > 1 and self._trains_again():
                self.earlier.append(self.watcher.run)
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
        while not self.halted.wait(0.05) and time.monotonic() < min(self.limit, self.watcher.deadline) + GRACE:
            if time.monotonic() > self.limit:
                self.watcher.deadline = min(self.limit, self.watcher.deadline)
        self.watcher.deadline = 0
        try:
            with self.stay_on_cpu:
                outcome: Report | InputError = self._report()
        except InputError as error:
            outcome = error
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        (self.scratch / "outcome").write_bytes(pickle.dumps(outcome))
        os._exit(0)

    def _report(self) -> Report:
        runs = [run for run in (*self.earlier, self.watcher.run) if run.events]
        built = list(self.watcher.built)
        if runs:
            report = check_run(runs[-1], built, self.names)
            return (
                replace(report, inferred=f"the last of {len(runs)} trainings; {report.inferred}")
                if runs[1:]
                else report
            )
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
