"""The command line. Exit status: 0 done, 1 a law failed, 2 bad input, 130 interrupted."""

import errno
import gc
import io
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

from ..errors import InputError, is_out_of_memory
from .options import parse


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
    except (InputError, OSError) as error:
        if _is_closed_pipe(error):  # the reader, such as `head`, has seen enough
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        cause = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else error
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        cause = "that does not fit in memory; choose a smaller --batch, --context or model, or a smaller file"
    print(f"minillm: {cause}", file=sys.stderr)
    return 2


def _is_closed_pipe(error: Exception) -> bool:
    on_windows = sys.platform == "win32" and isinstance(error, OSError) and error.errno == errno.EINVAL
    return isinstance(error, BrokenPipeError) or (on_windows and not getattr(error, "filename", None))


def _import_command(name: str) -> ModuleType:
    """Each command is a module with a `run`. Importing it only when it is wanted keeps torch out of --help."""
    if "torch" in sys.modules:  # another program is calling, and its objects are not ours to freeze
        return import_module(f".{name}", __name__)
    gc.disable()  # collecting among torch's objects, now and at exit, would be a quarter of a short command
    try:
        return import_module(f".{name}", __name__)
    finally:
        gc.freeze()
        gc.enable()
