"""`minillm check`: the laws, on the user's own model or training script."""

import json
import os
import pickle
import re
import subprocess
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

from ..errors import InputError, ScriptCrashed
lazy from ..checker import check  # a whole script imports torch in its own process
lazy from ..probe.loading import load_target
lazy from ..report import Report

# No window, no compiler, no upload, and nothing beside the user's files.
QUIET = {"MPLBACKEND": "Agg", "TORCHDYNAMO_DISABLE": "1", "WANDB_MODE": "disabled", "PYTHONDONTWRITEBYTECODE": "1"}


def run(args: Namespace) -> int:
    if re.fullmatch(r".+\.(py|ipynb)", args.target) and not re.search(r"\.(py|ipynb):", args.target):
        report = _check_script(Path(args.target).expanduser(), args.arguments, args.time_limit)
    elif args.arguments:
        raise InputError("arguments after -- are for a whole script: leave out :NAME")
    else:
        report = _check_named(args.target)
    print(json.dumps(report.as_dict()) if args.json else report)
    return 0 if report.ok else 1


def _check_named(target: str) -> Report:
    with redirect_stdout(sys.stderr):  # whatever the model prints is not part of the report
        return check(load_target(target))


def _check_script(path: Path, arguments: list[str], seconds: float) -> Report:
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    outcome = _run_script(path, arguments, seconds, Path.cwd())
    if isinstance(outcome, ScriptCrashed) and (folder := path.resolve().parent) != Path.cwd():
        print(f"{outcome}\ntrying again from {folder}, as its paths may start there", file=sys.stderr)
        second = _run_script(path.resolve(), arguments, seconds, folder)
        outcome = outcome if isinstance(second, ScriptCrashed) else second
    if isinstance(outcome, InputError):
        raise outcome
    print(file=sys.stderr)  # the script may have stopped in the middle of a line
    return outcome


def _run_script(path: Path, arguments: list[str], seconds: float, folder: Path) -> Report | InputError:
    start = (  # our own modules are compiled only once, unlike the user's
        f"import sys; sys.path.append({str(Path(__file__).parents[2])!r}); sys.dont_write_bytecode = "
        f"{sys.dont_write_bytecode}; import minillm.checker.script as s; sys.dont_write_bytecode = True"
    )
    with TemporaryDirectory(prefix="minillm-", ignore_cleanup_errors=True) as scratch:
        python = [sys.executable, "-P", "-Wignore:resource_tracker"]  # ending it abruptly leaves locks to be cleared
        command = [*python, "-c", f"{start}; s.main(*sys.argv[1:])", scratch, str(seconds), str(path)]
        environment = os.environ | QUIET | {"TMPDIR": scratch}
        status = subprocess.call(
            [*command, *arguments], stdin=subprocess.DEVNULL, stdout=2, env=environment, cwd=folder
        )
        if not Path(scratch, "outcome").is_file():
            return InputError(f"{path}: its process ended with status {status} before there was a report")
        return pickle.loads(Path(scratch, "outcome").read_bytes())
