"""The processes that a user's script starts, which could change any file."""

import multiprocessing
import shlex
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.process import BaseProcess
from typing import Any
from unittest.mock import patch

from .rewriting import is_the_users_code
from .shadow import Shadow


def _is_asked_by_the_user() -> bool:
    """Libraries start harmless helpers, such as `ldconfig`."""
    frame: Any = sys._getframe(2)
    while frame.f_globals.get("__name__") in ("os", "subprocess"):
        frame = frame.f_back
    return is_the_users_code(frame.f_code.co_filename)


def _skip(command: Any) -> int:
    words = command if isinstance(command, str) else shlex.join(map(str, command))
    print(f"skipped the command: {words}", file=sys.stderr)
    return 0


@contextmanager
def commands_skipped() -> Iterator[None]:
    start = subprocess.Popen.__init__

    def start_unless_the_users(self: subprocess.Popen, args: Any, *more: Any, **options: Any) -> None:
        if _is_asked_by_the_user():
            _skip(args)
            args, options = [sys.executable, "-c", ""], options | {"shell": False, "cwd": None}
        start(self, args, *more, **options)

    with patch("os.system", _skip), patch.object(subprocess.Popen, "__init__", start_unless_the_users):
        yield


@contextmanager
def workers_forked(shadow: Shadow) -> Iterator[None]:
    """Only a fork inherits the redirection. A worker that is started afresh would write to the real files."""
    start = BaseProcess.start

    def fork(worker: BaseProcess) -> None:
        if "fork" not in multiprocessing.get_all_start_methods():
            raise PermissionError("on this system minillm cannot keep a worker process from changing your files")
        shadow.is_empty = False  # what the worker writes, we are not told
        with patch.object(worker, "_Popen", multiprocessing.get_context("fork").Process._Popen):  # type: ignore[attr-defined]
            start(worker)

    with patch.object(BaseProcess, "start", fork):
        yield
