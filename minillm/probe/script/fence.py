"""Has Linux refuse this thread, and all that it starts, any write outside some folders. It cannot be undone."""

import ctypes
import os
import struct
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # Landlock's system calls, from linux/landlock.h
_ASK_VERSION, _PATH_BENEATH, _NO_NEW_PRIVILEGES = 1, 1, 38
_WRITE, _REMOVE_OR_MAKE, _REFER, _TRUNCATE = 1 << 1, 0x1FF0, 1 << 13, 1 << 14


def version() -> int:
    """Of Landlock; 0 if there is none, or only the first, which forbids moving files at all."""
    found = ctypes.CDLL(None).syscall(_CREATE_RULESET, None, 0, _ASK_VERSION) if sys.platform == "linux" else 0
    return found if found > 1 else 0


def allow_writing_only_in(folders: list[Path]) -> None:
    """This catches what goes behind Python's back. It does nothing on a system without Landlock."""
    if not version():
        return
    libc, rights = ctypes.CDLL(None), _WRITE | _REMOVE_OR_MAKE | _REFER | (_TRUNCATE if version() > 2 else 0)
    ruleset = libc.syscall(_CREATE_RULESET, struct.pack("Q", rights), 8, 0)
    for folder in filter(Path.is_dir, [*folders, Path("/dev"), Path("/proc")]):
        descriptor = os.open(folder, os.O_PATH)
        libc.syscall(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
        os.close(descriptor)
    libc.prctl(_NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    libc.syscall(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def fenced(function: Callable[[], Any], folders: list[Path]) -> Any:
    """Its result, from a thread of its own, so that the caller may go on writing."""
    if not version():
        return function()
    outcome: Future[tuple[Any, torch.device]] = Future()

    def run() -> None:
        try:
            allow_writing_only_in(folders)
            outcome.set_result((function(), torch.get_default_device()))
        except BaseException as error:
            outcome.set_exception(error)

    with patch("signal.signal"):  # only the main thread may set a handler
        threading.Thread(target=run, daemon=True).start()
        result, device = outcome.result()
    if device.type != "cpu":  # torch keeps this setting for each thread
        torch.set_default_device(device)
    return result
