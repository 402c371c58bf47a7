"""The process in which `minillm check train.py` runs the script. It ends by writing a report or a refusal.

The script has the main thread. When enough of a training has been seen it waits, and another thread checks its model.
Then its loops are ended early, so that its evaluation and sampling are seen too.
"""

import gc
import math
import multiprocessing
import os
import pickle
import sys
import threading
import time
import traceback
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

import torch

from ..errors import InputError, ScriptCrashed
from ..probe.adapter import Adapter
from ..probe.crash import Crash, one_line
from ..probe.loading import classes_in
from ..probe.script.fence import allow_writing_only_in
from ..probe.script.hurry import WithoutGpu, evaluations_shortened
from ..probe.script.keeping import cache_folders, files_kept
from ..probe.script.meter import METER
from ..probe.script.offline import GivenUp, go_offline
from ..probe.script.rewriting import imports_rewritten
from ..probe.script.source import (
    Statement,
    has_a_sampler_ahead,
    module_for,
    place_of,
    statements_of,
    trains_another_model,
)
from ..probe.script.watcher import Watcher
from ..probe.signatures import signature_of
from ..probe.state import seed_everything
from ..report import Report
from . import check
from .diagnosis.decoding import samplers_in
from .trained import Trained, free_generate, outermost, owners_of, report_on

GRACE = 2  # seconds for the script to reach a moment at which it can be halted
AFTERWARDS = 3  # seconds that it may go on for, after its last model was checked
PAUSE = 1  # seconds that it may take from one call of its model to the next, beyond the time of two steps
LAST_STEPS = 5  # whose time is added to that: a large model needs it to leave its loop and evaluate


class Script:
    def __init__(self, path: Path, scratch: Path, seconds: float) -> None:
        self.path, self.scratch, self.seconds = path, scratch, seconds
        self.limit, self.end = time.monotonic() + seconds, math.inf
        self.is_waiting, self.may_go_on = threading.Event(), threading.Semaphore(0)
        self.watcher, self.trainings = Watcher(self._enough), list[Trained]()
        self.statements, self.done = list[Statement](), 0
        self.error: str | None = None  # the first
        self.has_ended = self.is_cut_off = False
        self.names = vars(module_for(path.resolve(), "__main__"))
        self.without_gpu = WithoutGpu()

    def run(self) -> None:
        """A notebook carries on after an error, as its author would."""
        self.statements, watcher = statements_of(self.path.resolve()), self.watcher
        for statement in self.statements:
            self.done, events = self.done + 1, len(watcher.run.events)
            try:
                exec(statement.code, self.names)
            except GivenUp:
                watcher.run.predictions = watcher.run.settled_predictions
            except (Exception, SystemExit) as error:
                if self.is_cut_off:  # the checker has taken its weights away
                    return
                if not (isinstance(error, SystemExit) and not error.code):
                    self.error = self.error or f"{place_of(error, self.path)}: it raised {one_line(error)}"
                    if len(watcher.run.events) > events and not self.trainings:  # later, ending its loops may do it
                        watcher.run.crash = Crash(error)
                    elif watcher.aftermath:
                        watcher.run.later_errors.append(error)
                is_over = isinstance(error, SystemExit) or not (self.trainings or watcher.runs[1:])
                if self.path.suffix != ".ipynb" and is_over:
                    return
            watcher.next_statement()
            if watcher.run.steps > 1 and not watcher.aftermath:
                self._enough()
        watcher.run.is_complete = watcher.run.has_ended = True

    def _trains_again(self) -> bool:
        return trains_another_model(self.statements, self.done)

    def _enough(self) -> None:
        sys.setprofile(None)  # it slows down every thread
        with self.watcher.unobserved():
            self.is_waiting.set()
            self.may_go_on.acquire()
        self.watcher.let_go()

    def supervise(self) -> NoReturn:
        try:
            while self._wait() and self._may_go_on():
                self.is_waiting.clear()
                self.watcher.deadline = math.inf  # the check itself may have outlasted it
                self.may_go_on.release()
            self.watcher.deadline, self.is_cut_off = 0, True  # it halts at its next operation
            with self.without_gpu.if_needed():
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

    def _wait(self) -> bool:
        """For the script to wait in its turn. False if its time is up first."""
        watcher = self.watcher
        while not self.is_waiting.wait(0.02):
            now = time.monotonic()
            if (aftermath := watcher.aftermath) and self.end < math.inf:  # a slow model's sampler is seen too
                self.end = max(self.end, aftermath.learnt_at + PAUSE + 2 * watcher.run.seconds_a_step)
                self.limit = max(self.limit, self.end)
            if now > self.limit:
                watcher.deadline = 0
            is_stuck = now > watcher.deadline + GRACE > GRACE and not self._trains_again()  # busy without torch
            can_halt = not watcher.is_busy or now > self.limit + self.seconds  # not in a backward pass
            if can_halt and (is_stuck or now > self.limit + GRACE or self._has_had_its_time(now)):
                return False
        return True

    def _has_had_its_time(self, now: float) -> bool:
        """For what follows its training. What it does before it samples, such as drawing plots, may take longer."""
        if not self.watcher.aftermath:
            return now > self.end + AFTERWARDS and not self._runs_another_loop()
        if now <= self.end:
            return False
        frame = sys._current_frames()[threading.main_thread().ident or 0]
        return bool(samplers_in(self.watcher.run)) or not has_a_sampler_ahead(frame, self.statements[self.done :])

    def _runs_another_loop(self) -> bool:
        """It gets time of its own, as does a new kind of model, unlike each run of a sweep through one loop."""
        *earlier, latest = (run.kind for run in list(self.watcher.runs))
        return bool(latest) and latest not in earlier

    def _may_go_on(self) -> bool:
        if self.has_ended or self.watcher.aftermath or not self.watcher.run.steps:
            return False
        with self.without_gpu.if_needed():
            start, has_new_model = time.monotonic(), self._check_the_runs()
        self.limit += time.monotonic() - start  # the limit is on the script's own time
        if self.end == math.inf and self._trains_again():
            for each in self.trainings:
                each.is_superseded = True
        elif has_new_model or self._runs_another_loop() or self.end == math.inf:
            self.end = time.monotonic() + AFTERWARDS + LAST_STEPS * self.watcher.run.seconds_a_step
            self.limit = max(self.limit, self.end)  # it is a limit on reaching a step
            go_offline()
        return time.monotonic() < min(self.limit, self.end)

    def _check_the_runs(self) -> bool:
        """Those that are new, and whether any had a new kind of model. A lone backward pass is no training."""
        built, known = list(self.watcher.built.modules), len(self.trainings)
        runs = [run for run in self.watcher.runs if run.events and (owners_of(run, built) or run.alignments)]
        for run in [run for run in runs if run.steps > 1] or runs[-1:]:
            if not any(run is each.run for each in self.trainings):
                self.trainings.append(Trained.of(run, built, self.names, self.trainings))
        return any(each.report is not None for each in self.trainings[known:])

    def _report(self) -> Report:
        self._check_the_runs()
        if self.trainings:
            return report_on(self.trainings)
        if runs := [run for run in self.watcher.runs if run.steps and run.start]:  # of tensors outside any module
            return report_on([Trained.of(runs[-1], [], self.names, [])])
        if not self.has_ended:
            advice = "make it smaller with its own arguments, after --, or raise --time-limit"
            message = f"{self.path}: no training step within the limit of {self.seconds:g} seconds; {advice}"
            raise InputError(f"{message}. Before that, in {self.error}" if self.error else message)
        models = [model for model in outermost(list(self.watcher.built.modules)) if list(model.parameters())]
        if self.error and (self.path.suffix != ".ipynb" or self.watcher.run.optimizers or not models):
            raise ScriptCrashed(self.error)
        if not models:
            raise InputError(self._choices())
        model = max(reversed(models), key=lambda model: sum(weight.numel() for weight in model.parameters()))
        report = check(Adapter(model, generate=free_generate(model, self.names)))
        return replace(report, inferred=f"nothing trains, so this is the largest model built; {report.inferred}")

    def _choices(self) -> str:
        calls = []
        for name in classes_in(self.names):
            parameters = signature_of(self.names[name]).parameters.values()
            needed = [f"{p.name}=..." for p in parameters if p.default is p.empty and not str(p).startswith("*")]
            calls.append(f'\n  minillm check "{self.path}:{name}({", ".join(needed)})"')
        return f"{self.path} trains nothing and builds no model" + (
            f". Name one:{''.join(calls[::-1])}" if calls else ""
        )


def main(scratch: str, seconds: str, file: str, *arguments: str) -> None:
    path, sys.argv = Path(file), [file, *arguments]
    script = Script(path, Path(scratch), float(seconds))
    with suppress(ImportError):
        import numpy.random  # noqa: F401 (so that it is seeded too)
    gc.freeze()  # or each collection walks through all of torch's objects
    seed_everything(0, torch.device("cpu"))
    METER.always_teaches = True
    with ExitStack() as stack:
        stack.enter_context(files_kept(Path(scratch), path, Path.cwd()))
        stack.enter_context(imports_rewritten(path.resolve().parent, Path.cwd()))
        allow_writing_only_in([Path(scratch), *cache_folders(path, Path.cwd())])
        threading.Thread(target=script.supervise, daemon=True).start()
        for manager in (script.without_gpu.standing_in(), evaluations_shortened(), script.watcher.watching()):
            stack.enter_context(manager)
        try:
            script.run()
        except (InputError, SyntaxError) as error:
            script.error = f"{path}: {error}"
        script.has_ended = True
        script.is_waiting.set()
        threading.Event().wait()  # the other thread ends the process
