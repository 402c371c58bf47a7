"""Skips the shell commands of a user's script, which could change any file."""

import shlex
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from .rewriting import is_the_users_code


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
