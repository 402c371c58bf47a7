"""Refusals that must come before the work starts."""

import os
import re
import tempfile
from importlib.util import find_spec
from pathlib import Path

import torch

from ..limits import InputError


def choose_device(name: str | None) -> torch.device:
    """Under torchrun, each process takes its own GPU."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    if name == "cpu":
        return torch.device(name)
    if not (found := re.fullmatch(r"cuda(?::(\d+))?", name)):
        raise InputError(f"the device must be cpu, cuda or cuda:N, not {name!r}")
    index, available = int(found[1] or os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    if index >= available:
        raise InputError(f"there is no device cuda:{index}: torch finds {available} GPUs")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def require_writable(path: Path, *others: Path | None) -> None:
    """`others` are the command's other files, which writing `path` must not destroy."""
    for other in filter(None, others):
        if path.resolve() == other.resolve() or (path.exists() and other.exists() and path.samefile(other)):
            raise InputError(f"{path}: cannot be an output, as it is also an input or another output")
    if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
        raise InputError(f"{path}: cannot be written: it is read-only, or not a plain file")
    try:
        tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror}") from None


def require_drawable(path: Path | None, *others: Path | None) -> None:
    if path is None:
        return
    require_writable(path, *others)
    if path.suffix.lower() != ".png":
        raise InputError(f"{path}: a plot's name must end in .png")
    if not find_spec("matplotlib"):
        raise InputError("--plot needs matplotlib: install minillm-spec with its `plot` extra")
