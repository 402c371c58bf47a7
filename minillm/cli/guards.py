"""Refusals that must come before the work starts."""

import os
import re
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

import torch

from ..errors import InputError
from .display import note

_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")  # a container's


def choose_device(name: str | None) -> torch.device:
    """Any that torch knows. The default is CUDA, if a GPU is there and this torch can run on it."""
    if name is None and torch.cuda.is_available():
        try:
            return choose_device("cuda")
        except InputError as error:
            note(f"using the CPU, as {error}")
    try:
        device = torch.device(name or "cpu")
    except RuntimeError:
        raise InputError(f"torch knows no device {name!r}; the usual ones are cpu, cuda or cuda:N, and mps") from None
    if device.type == "cuda" and device.index is None:  # under torchrun, each process takes its own GPU
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    try:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        torch.ones(2, device=device).cumsum(0).tolist()
    except Exception as error:  # each kind of device fails in its own way
        raise InputError(
            f"there is no device {device} that works: {str(error).strip().splitlines()[0][:100]}"
        ) from None
    return device


@contextmanager
def memory_limited(device: torch.device) -> Iterator[None]:
    """Linux grants more memory than it has, and then kills the process. Under a limit it refuses, which can be told."""
    if sys.platform != "linux" or device.type != "cpu":
        yield
        return
    import resource

    def bytes_in(file: str, name: str) -> int:
        return 1024 * sum(map(int, re.findall(rf"^(?:{name}):\s*(\d+)", Path(file).read_text("ascii", "ignore"), re.M)))

    before, room = resource.getrlimit(resource.RLIMIT_DATA), bytes_in("/proc/meminfo", "MemAvailable|SwapFree")
    for file in _MEMORY_LIMITS:
        with suppress(OSError, ValueError):  # there is none, or it says "max"
            room = min(room, int(Path(file).read_text("ascii")) - bytes_in("/proc/self/status", "RssAnon"))
    limit = bytes_in("/proc/self/status", "VmData") + room
    if room > 0 and (before[0] == resource.RLIM_INFINITY or limit < before[0]):
        resource.setrlimit(resource.RLIMIT_DATA, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def require_writable(path: Path, *others: Path | None) -> None:
    """`others` are the command's other files, which writing `path` must not destroy."""
    for other in filter(None, others):
        if path.resolve() == other.resolve() or (path.exists() and other.exists() and path.samefile(other)):
            raise InputError(f"{path}: cannot be an output, as it is also an input or another output")
    if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
        raise InputError(f"{path}: cannot be written: it is read-only, or not a plain file")
    try:  # on Windows, tempfile tries for ever in a folder that is denied
        trial = path.resolve().with_name(f".{secrets.token_hex(8)}")
        trial.touch(exist_ok=False)
        trial.unlink()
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
