"""`minillm train`: starts or resumes a run, keeps its checkpoint up to date, and reports."""

import json
import signal
import textwrap
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from ..errors import InputError
from ..jobs.appraisal import appraise
from ..jobs.kind import Files, Reading
from ..jobs.output import Output
from ..jobs.runs import Request, Run, new_run, resumed_run
from ..training import evaluate, processes, training_steps
from ..training.schedule import best_round
from .display import note, shown
from .guards import choose_device, memory_limited, require_drawable, require_writable
from .options import SIZES
from .tables import print_history
lazy from .plots import plot_history  # matplotlib is an extra

SAVE_EVERY = 1.0  # seconds
SAVE_SHARE = 0.02  # of the run's time at most, so a large model is saved less often


def run(args: Namespace) -> int:
    output = Output(args.out or Path(f"{args.kind}.pt"))
    for path in (output.path, output.beside):
        require_writable(path, args.file, args.val)
    require_drawable(args.plot, args.file, args.val, output.path)
    device = choose_device(args.device)
    with (
        processes.joined(device),
        memory_limited(device),
        output.reserved() if processes.rank() == 0 else nullcontext(),
    ):
        if output.latest.exists() and not (args.resume or args.overwrite):
            raise InputError(f"{output.latest}: exists already; use --resume, --overwrite or another --out")
        current = resumed_run(_request(args), output.latest) if args.resume else new_run(_request(args))
        is_own = args.resume and output.latest == output.path and not current.training.finished
        current.source.job.model.to(device)
        started = time.monotonic()
        if saved_in := _train_and_save(current, output, in_place=is_own or not output.latest.exists()):
            note(f"stopped at step {current.training.progress.step} and saved in {saved_in}; add --resume to carry on")
            return 130
        _report(current, output.path, args, time.monotonic() - started)
    return 0


def _request(args: Namespace) -> Request:
    files = Files(args.file, args.val, Reading(args.separator, args.columns))
    sizes = {size: getattr(args, size) for size in SIZES if getattr(args, size)}
    return Request(
        args.kind, files, args.recipe, args.seed, args.steps, args.batch, args.rate, args.float32, sizes, args.arch
    )


def _train_and_save(current: Run, output: Output, in_place: bool) -> Path | None:
    """Where the run was saved, if it was interrupted."""
    job, progress, saves = current.source.job, current.training.progress, processes.rank() == 0
    steps = training_steps(job.model, job.data, job.held_out, current.training.recipe, progress)
    due = time.monotonic() + SAVE_EVERY
    with _held_signals() as signals:
        for schedule in shown(steps, progress, current.kind, current.source.notes):
            if progress.step >= schedule.end:
                continue
            if any(processes.added(len(signals))):
                return output.save_unfinished(current.checkpoint(finished=False), in_place) if saves else output.path
            if (now := time.monotonic()) > due and saves:
                with suppress(PermissionError):  # the next save may find it free
                    output.save_unfinished(current.checkpoint(finished=False), in_place)
                due = now + max(SAVE_EVERY, (time.monotonic() - now) / SAVE_SHARE)
        if saves:
            output.save_finished(current.checkpoint(finished=True))
    return None


def _report(current: Run, path: Path, args: Namespace, seconds: float) -> None:
    kind, source, progress = current.kind, current.source, current.training.progress
    score = evaluate(source.job.model, source.job.validation)
    if processes.rank() > 0:
        return
    warning, score = appraise(source.job, progress.history, score), kind.counting(score, source.unscored)
    kept = best_round(progress.history) if progress.best else progress.step
    if args.json:
        facts = {"checkpoint": str(path), "steps": progress.step, "kept_step": kept, "seconds": round(seconds, 2)}
        data = {"overlap": source.overlap, "unscored": source.unscored, "warning": warning}
        print(json.dumps(kind.measures(score) | facts | data | {"history": progress.history}))
    else:
        print_history(progress.history, kind)
        weights = "" if kept == progress.step else f", with the weights of step {kept}"
        print(f"\nValidation: {kind.headline(score)}{weights}")
        if source.unscored:
            print(kind.unscored_note.format(source.unscored))
        if warning:
            print(textwrap.fill(warning, 80))
        print(f"Saved in {path} after {seconds:.1f} s of training")
    if args.plot:
        plot_history(args.plot, progress.history, kind.accuracies, title=args.file.name if args.file else args.kind)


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
