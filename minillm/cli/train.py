"""`minillm train`: starts or resumes a run, keeps its checkpoint up to date, and reports."""

import json
import os
import signal
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist

from ..limits import InputError
from ..training import evaluate, rank, summed_over_processes, training_steps
from .guards import choose_device, require_drawable, require_writable
from .progress import note, shown
from .runs import Run, new_run, resumed_run
from .tables import headline, measures, print_history

SAVE_EVERY = 1.0  # seconds
SAVE_SHARE = 0.02  # of the run's time at most, so a large model is saved less often


def run(args: Namespace) -> int:
    args.out = args.out or Path(f"{args.kind}.pt")
    require_writable(args.out, args.file, args.val)
    require_drawable(args.plot, args.file, args.val, args.out)
    if args.out.exists() and not (args.resume or args.overwrite):
        raise InputError(f"{args.out}: exists already; use --resume, --overwrite or another --out")
    device = choose_device(args.device)
    with _process_group(device):
        current = resumed_run(args) if args.resume else new_run(args)
        current.source.job.model.to(device)
        started = time.monotonic()
        if not _train_and_save(current, args):
            note(f"stopped at step {current.progress.step} and saved in {args.out}; add --resume to carry on")
            return 130
        _report(current, args, time.monotonic() - started)
    return 0


def _train_and_save(current: Run, args: Namespace) -> bool:
    """Whether the run reached its end."""
    job, progress = current.source.job, current.progress
    steps = training_steps(job.model, job.data, job.held_out, current.recipe, progress)
    due, interrupted = time.monotonic() + SAVE_EVERY, False
    with _held_signals() as signals:
        for _ in shown(steps, progress, args.kind):
            if interrupted := any(summed_over_processes(len(signals))):
                break
            if (now := time.monotonic()) > due:
                current.save(args.out)
                due = now + max(SAVE_EVERY, (time.monotonic() - now) / SAVE_SHARE)
        current.save(args.out)
    return not interrupted


def _report(current: Run, args: Namespace, seconds: float) -> None:
    job, history = current.source.job, current.progress.history
    score = evaluate(job.model, job.validation)
    if rank() > 0:
        return
    if args.json:
        facts = {"checkpoint": str(args.out), "steps": current.progress.step, "seconds": round(seconds, 2)}
        print(json.dumps(measures(score, args.kind) | facts | {"overlap": current.source.overlap, "history": history}))
    else:
        print_history(history, args.kind)
        print(f"\nValidation: {headline(score, args.kind)}\nSaved in {args.out} after {seconds:.1f} s of training")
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
