"""Where a run saves itself. A finished model stays until its successor has finished."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ..errors import InputError
from .checkpoint import Checkpoint
from .storage import remove_partial_files, replace_patiently, write


class Output:
    """A run under way goes to `path` itself only if nothing there is worth keeping, and otherwise beside it."""

    def __init__(self, path: Path) -> None:
        self.path, self.real_path = path, path.resolve()
        self.beside = self.real_path.with_name(f"{self.real_path.name}.unfinished")

    @property
    def latest(self) -> Path:
        """What --resume carries on."""
        return self.beside if self.beside.exists() else self.path

    @contextmanager
    def reserved(self) -> Iterator[None]:
        """The system lifts the lock if the process is killed."""
        lock = FileLock(self.real_path.with_name(f".{self.real_path.name}.lock"), timeout=0)
        try:
            lock.acquire()
        except Timeout:
            raise InputError(f"{self.path}: another run is saving there; give this one its own --out") from None
        try:
            remove_partial_files(self.real_path)
            remove_partial_files(self.beside)
            yield
        finally:
            with suppress(OSError):  # Windows removes it on release
                Path(lock.lock_file).unlink()
            lock.release()

    def save_unfinished(self, checkpoint: Checkpoint, in_place: bool) -> Path:
        if in_place:
            with suppress(PermissionError):  # another program keeps it open
                write(self.path, checkpoint.as_bytes())
                self.beside.unlink(missing_ok=True)
                return self.path
        write(self.beside, checkpoint.as_bytes(), standing_for=self.path)
        return self.beside

    def save_finished(self, checkpoint: Checkpoint) -> None:
        """By way of the file beside, so that no kill leaves a stale one there."""
        self.save_unfinished(checkpoint, in_place=False)
        try:
            replace_patiently(self.beside, self.real_path)
        except OSError as error:
            raise InputError(f"{self.path}: {error.strerror}; the finished model is in {self.beside}") from error
