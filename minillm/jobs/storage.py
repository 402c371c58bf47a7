"""Writing a file so that a kill, a full disk or another program leaves either the old one or the whole new one."""

import os
import secrets
import shutil
import time
from contextlib import suppress
from glob import escape
from pathlib import Path

HELD_OPEN = 5.0  # seconds to wait for a file that another program has open, which on Windows bars replacing it


def write(path: str | Path, contents: bytes, standing_for: Path | None = None) -> None:
    """A file that stands for another gets its permissions, and its name in an error."""
    target = Path(path).resolve()
    partial = target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as file:
            with suppress(FileNotFoundError):
                shutil.copymode(standing_for or target, partial)  # a private model stays private
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        replace_patiently(partial, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(standing_for or path)) from error  # a failed write names no file
    finally:
        partial.unlink(missing_ok=True)


def replace_patiently(new: Path, old: Path) -> None:
    give_up = time.monotonic() + HELD_OPEN
    while time.monotonic() < give_up:
        with suppress(PermissionError):
            new.replace(old)
            return
        time.sleep(0.05)
    new.replace(old)


def remove_partial_files(path: Path) -> None:
    """Those that a killed process left behind."""
    for partial in path.parent.glob(f".{escape(path.name)}.{'[0-9a-f]' * 8}.partial"):
        partial.unlink(missing_ok=True)
