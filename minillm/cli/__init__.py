"""The command line. Exit status: 0 done, 1 a law failed, 2 bad input, 130 interrupted."""

import gc
import io
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

from ..limits import InputError
from .arguments import parse


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="surrogateescape")  # whatever the locale says
    warnings.filterwarnings("ignore", "Failed to initialize NumPy")  # torch's; nothing here needs it
    try:
        args = parse(sys.argv[1:] if argv is None else argv)
        status = _import_command(args.command).run(args)
        sys.stdout.flush()
        return status or 0
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (InputError, OSError) as error:
        cause = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else error
        print(f"minillm: {cause}", file=sys.stderr)
        return 2


def _import_command(name: str) -> ModuleType:
    """Each command is a module with a `run`. Importing it only when it is wanted keeps torch out of --help."""
    gc.disable()  # collecting among torch's objects, now and at exit, would be a quarter of a short command
    try:
        return import_module(f".{name}", __name__)
    finally:
        gc.freeze()
        gc.enable()
