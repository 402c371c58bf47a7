"""`minillm train`: starts or resumes a run, keeps its checkpoint up to date, and reports."""

import json
import os
import signal
import textwrap
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import torch
import torch.distributed as dist

from .. import processes
from ..appraisal import appraise
from ..limits import InputError
from ..schedule import best_round
from ..training import evaluate, training_steps
from .guards import choose_device, memory_limited, require_drawable, require_writable
from .output import Output
from .progress import note, shown
from .runs import Run, new_run, resumed_run
from .tables import headline, measures, print_history, unscored_note, with_unscored

SAVE_EVERY = 1.0  # seconds
SAVE_SHARE = 0.02  # of the run's time at most, so a large model is saved less often


def run(args: Namespace) -> int:
    args.out = args.out or Path(f"{args.kind}.pt")
    for path in (args.out, Output(args.out).beside):
        require_writable(path, args.file, args.val)
    require_drawable(args.plot, args.file, args.val, args.out)
    device, output = choose_device(args.device), Output(args.out)
    with _process_group(device), memory_limited(device), output.reserved() if processes.rank() == 0 else nullcontext():
        if output.latest.exists() and not (args.resume or args.overwrite):
            raise InputError(f"{output.latest}: exists already; use --resume, --overwrite or another --out")
        current = resumed_run(args, output.latest) if args.resume else new_run(args)
        is_own = args.resume and output.latest == args.out and not current.had_finished
        current.source.job.model.to(device)
        started = time.monotonic()
        if saved_in := _train_and_save(current, args, output, in_place=is_own or not output.latest.exists()):
            note(f"stopped at step {current.progress.step} and saved in {saved_in}; add --resume to carry on")
            return 130
        _report(current, args, time.monotonic() - started)
    return 0


def _train_and_save(current: Run, args: Namespace, output: Output, in_place: bool) -> Path | None:
    """Where the run was saved, if it was interrupted."""
    job, progress, saves = current.source.job, current.progress, processes.rank() == 0
    steps = training_steps(job.model, job.data, job.held_out, current.recipe, progress)
    due = time.monotonic() + SAVE_EVERY
    with _held_signals() as signals:
        for schedule in shown(steps, progress, args.kind, first_pair=current.source.first_pair):
            if progress.step >= schedule.end:
                continue
            if any(processes.added(len(signals))):
                return output.save_unfinished(current.contents(finished=False), in_place) if saves else args.out
            if (now := time.monotonic()) > due and saves:
                with suppress(PermissionError):  # the next save may find it free
                    output.save_unfinished(current.contents(finished=False), in_place)
                due = now + max(SAVE_EVERY, (time.monotonic() - now) / SAVE_SHARE)
        if saves:
            output.save_finished(current.contents(finished=True))
    return None


def _report(current: Run, args: Namespace, seconds: float) -> None:
    source, history, steps = current.source, current.progress.history, current.progress.step
    score = evaluate(source.job.model, source.job.validation)
    if processes.rank() > 0:
        return
    warning = appraise(source.job, history, score)
    score, kept = (
        with_unscored(score, source.unscored, args.kind),
        best_round(history) if current.progress.best else steps,
    )
    if args.json:
        facts = {"checkpoint": str(args.out), "steps": steps, "kept_step": kept, "seconds": round(seconds, 2)}
        data = {"overlap": source.overlap, "unscored": source.unscored, "warning": warning, "history": history}
        print(json.dumps(measures(score, args.kind) | facts | data))
    else:
        print_history(history, args.kind)
        weights = "" if kept == steps else f", with the weights of step {kept}"
        print(f"\nValidation: {headline(score, args.kind)}{weights}")
        for remark in filter(None, [unscored_note(source.unscored, args.kind), warning]):
            print(textwrap.fill(remark, 80))
        print(f"Saved in {args.out} after {seconds:.1f} s of training")
    if args.plot:
        from .plots import plot_history

        plot_history(args.plot, history, args.kind, title=args.file.name if args.file else args.kind)


@contextmanager
def _held_signals() -> Iterator[list[int]]:
    """Ctrl-C is noted instead of raised, so that the step under way is finished and what is saved is whole."""
    received: list[int] = []
    stops = signal.SIGINT, signal.SIGTERM
    before = [signal.signal(stop, lambda number, _: received.append(number)) for stop in stops]
    try:
        yield received
    finally:
        for stop, handler in zip(stops, before, strict=True):
            signal.signal(stop, handler)


@contextmanager
def _process_group(device: torch.device) -> Iterator[None]:
    if dist.is_torchelastic_launched() and int(os.environ["WORLD_SIZE"]) > 1:
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    try:
        yield
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
