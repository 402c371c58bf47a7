"""A view of the file system in which every change goes to a scratch folder, and is seen by later reads."""

import errno
import os
import shutil
from pathlib import Path


class MissingFolder(FileNotFoundError):
    """A file was to be written into it."""


class Shadow:
    """Its own calls must reach the real file system. `redirection.py` sees to that."""

    def __init__(self, scratch: Path, exempt: list[Path]) -> None:
        self.root, self.exempt = scratch / "files", exempt
        self.gone: set[Path] = set()  # real paths that were removed
        self.root.mkdir()
        self.is_empty = True

    def real(self, path: str | os.PathLike, follow: bool = True) -> Path | None:
        """The absolute path that is meant; None if it is not shadowed."""
        given = Path(os.path.abspath(os.fsdecode(path)))
        if any(map(given.is_relative_to, ("/dev", "/proc"))) or given.name.lower() == "nul":
            return None
        resolved = given.resolve() if follow else given.parent.resolve() / given.name
        if resolved.is_relative_to(self.root) and (parts := resolved.relative_to(self.root).parts):
            return Path(f"{parts[0].removeprefix('drive')}{':' if os.name == 'nt' else ''}{os.sep}", *parts[1:])
        return None if any(map(resolved.is_relative_to, self.exempt)) else resolved

    def is_the_users(self, path: str | bytes | os.PathLike) -> bool:
        name = os.fsdecode(path)
        return self.real(name) is not None and not Path(name).resolve().is_relative_to(self.root)

    def twin(self, real: Path) -> Path:
        return self.root.joinpath(f"drive{real.drive.rstrip(':')}", *real.parts[1:])

    def _original_shows(self, real: Path) -> bool:
        return os.path.lexists(real) and self.gone.isdisjoint([real, *real.parents])

    def current(self, real: Path) -> Path:
        """Where it is now. If it is nowhere, a path at which there is nothing."""
        twin = self.twin(real)
        return real if self._original_shows(real) and (twin.is_dir() or not os.path.lexists(twin)) else twin

    def writable(self, real: Path, keep: bool = True) -> Path:
        twin, now = self.twin(real), self.current(real)
        if not self.current(real.parent).is_dir():
            raise MissingFolder(errno.ENOENT, os.strerror(errno.ENOENT), str(real))
        twin.parent.mkdir(parents=True, exist_ok=True)
        self.is_empty = False
        if now != twin and now.is_dir():
            twin.mkdir(exist_ok=True)
        elif now != twin:
            shutil.copyfile(real, twin) if keep else twin.touch()
        return twin

    def entries(self, real: Path) -> list[os.DirEntry]:
        twin = self.twin(real)
        own = {entry.name: entry for entry in os.scandir(twin)} if twin.is_dir() else {}
        if not self._original_shows(real):
            return list(own.values() if twin.is_dir() else os.scandir(twin))
        kept = {entry.name: entry for entry in os.scandir(real) if real / entry.name not in self.gone}
        return list((kept | own).values())

    def remove(self, real: Path) -> None:
        """With all that is in it."""
        os.lstat(self.current(real))  # raises if there is nothing
        twin = self.twin(real)
        shutil.rmtree(twin) if twin.is_dir() and not twin.is_symlink() else twin.unlink(missing_ok=True)
        self.gone.add(real)
        self.is_empty = False

    def move(self, source: Path, target: Path) -> None:
        if source != target:
            os.lstat(self.current(source))
            self._copy_up(source)
            if os.path.lexists(self.current(target)):
                self.remove(target)
            os.rename(self.twin(source), self.writable(target))
            self.gone.add(source)

    def _copy_up(self, real: Path) -> None:
        if self.writable(real).is_dir():
            for entry in self.entries(real):
                self._copy_up(real / entry.name)
