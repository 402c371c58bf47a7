"""Sends a program's file operations through a `Shadow`, so that it changes no file of the user's."""

import errno
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial, wraps
from pathlib import Path
from typing import Any

from .shadow import Shadow

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
READERS = ["os.stat", "os.statx", "os.lstat", "os.access", "os.chdir", "os.readlink", "os.listxattr"]
CHANGERS = dict.fromkeys(["os.mkdir", "os.chmod", "os.chown", "os.utime", "os.truncate", "os.setxattr"], 0)
CHANGERS |= {"os.symlink": 1}  # the place of the path among the arguments
_CHANGING_EVENTS = {"open", "os.remove", "os.rename", "os.rmdir", "os.truncate"}
_PATH_KEYWORDS = ("path", "file", "f", "filename", "database", "name", "directory", "where")


@cache
def audited() -> list[Redirection]:
    """Those in force. They share one hook, as none can be taken off again, and each slows every call of `id`."""
    redirections: list[Redirection] = []

    def hook(event: str, arguments: tuple) -> None:
        if event in _CHANGING_EVENTS:
            for redirection in redirections:
                redirection.audit(event, arguments)

    sys.addaudithook(hook)
    return redirections


class Redirection:
    def __init__(self, shadow: Shadow) -> None:
        self.shadow, self.own, self.is_on = shadow, threading.local(), False

    @contextmanager
    def bypassed(self) -> Iterator[None]:
        """Inside, this thread sees the real files."""
        before, self.own.busy = getattr(self.own, "busy", False), True
        try:
            yield
        finally:
            self.own.busy = before

    def audit(self, event: str, arguments: tuple) -> None:
        """Refuses a change that has come by a way that is not redirected, such as `io.FileIO`."""
        if getattr(self.own, "busy", False):
            return
        if event == "open" and (not arguments[2] & _WRITING or os.path.isdir(arguments[0])):  # tempfile names a folder
            return
        with self.bypassed():
            for path in arguments[: 2 if event == "os.rename" else 1]:
                if isinstance(path, str | bytes | os.PathLike) and self.shadow.is_the_users(path):
                    raise PermissionError(errno.EACCES, "minillm keeps your files as they are", os.fspath(path))

    def replacement(self, original: Callable, handle: Callable, place: int = 0) -> Callable:
        """`handle(call, real, arguments)` does the work. `call(path)` is the original, on that path."""

        @wraps(original, updated=())
        def redirected(*args: Any, **kwargs: Any) -> Any:
            key = None if len(args) > place else next(filter(kwargs.__contains__, _PATH_KEYWORDS), None)
            path = kwargs[key] if key else args[place] if len(args) > place else "."
            is_path = isinstance(path, str | bytes | os.PathLike) and path not in ("", ":memory:")
            is_ours = getattr(self.own, "busy", False) or not self.is_on  # a module may keep this function for good
            if is_ours or not is_path or kwargs.get("dir_fd") is not None:
                return original(*args, **kwargs)

            def call(other: Path | None) -> Any:
                if other is None:
                    return original(*args, **kwargs)
                if key:
                    return original(*args, **kwargs | {key: str(other)})
                return original(*args[:place], str(other), *args[place + 1 :], **kwargs)

            with self.bypassed():
                return handle(call, path, *args[place + 1 :], **{k: v for k, v in kwargs.items() if k != key})

        return redirected

    def read(self, call: Callable, path: Any, *_: Any, follow: bool = True, **__: Any) -> Any:
        real = None if self.shadow.is_empty else self.shadow.real(path, follow)
        if real is None or (self.shadow.current(real) == real and os.path.lexists(path)):
            return call(None)
        try:
            return call(self.shadow.current(real))
        except FileNotFoundError as error:
            error.filename = os.fspath(path)
            raise

    def write(self, call: Callable, path: Any, *_: Any, keep: bool = True, **__: Any) -> Any:
        real = self.shadow.real(path)
        return call(real and self.shadow.writable(real, keep))

    def open(self, call: Callable, path: Any, mode: str = "r", *_: Any, opener: Any = None, **__: Any) -> Any:
        if opener:  # it calls os.open itself
            self.own.busy = False
            return call(None)
        return self.write(call, path, keep="w" not in mode) if set(mode) & set("wax+") else self.read(call, path)

    def open_descriptor(self, call: Callable, path: Any, flags: int, *_: Any, **__: Any) -> Any:
        return self.write(call, path, keep=not flags & os.O_TRUNC) if flags & _WRITING else self.read(call, path)

    def remove(self, call: Callable, path: Any, ignore_errors: bool = False, *_: Any, **__: Any) -> None:
        with suppress(*[OSError] if ignore_errors else []):
            self.shadow.remove(real) if (real := self.shadow.real(path, follow=False)) else call(None)

    def remove_folder(self, call: Callable, path: Any, **_: Any) -> None:
        if (real := self.shadow.real(path)) and self.shadow.entries(real):
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), os.fspath(path))
        self.remove(call, path)

    def move(self, call: Callable, source: Any, target: Any, **_: Any) -> None:
        old, new = (self.shadow.real(path, follow=False) for path in (source, target))
        if old and new:
            self.shadow.move(old, new)
        elif old:  # as between two disks; `shutil.move` then copies
            raise OSError(errno.EXDEV, os.strerror(errno.EXDEV), os.fspath(source))
        else:
            os.replace(source, self.shadow.writable(new, keep=False) if new else target)

    def scan(self, call: Callable, path: Any) -> Any:
        if self.shadow.is_empty or not (real := self.shadow.real(path)):
            return call(None)
        return _Entries(_Entry(entry, os.path.join(path, entry.name)) for entry in self.shadow.entries(real))

    def names(self, call: Callable, path: Any) -> list:
        real = None if self.shadow.is_empty else self.shadow.real(path)
        return [entry.name for entry in self.shadow.entries(real)] if real else call(None)

    def replacements(self) -> dict[str, Callable]:
        """For Python's own functions: what makes a replacement out of each."""
        found = {name: (partial(self.read, follow=name not in ("os.lstat", "os.readlink")), 0) for name in READERS}
        found |= {name: (partial(self.write), place) for name, place in CHANGERS.items()}
        handles: dict[str, Callable] = {
            "builtins.open io.open tarfile.bltn_open bz2._builtin_open": self.open,
            "os.open": self.open_descriptor,
            "os.remove os.unlink shutil.rmtree": self.remove,
            "os.rmdir": self.remove_folder,
            "os.rename os.replace": self.move,
            "os.scandir": self.scan,
            "os.listdir": self.names,
        }
        found |= {name: (partial(handle), 0) for names, handle in handles.items() for name in names.split()}
        return {name: partial(self.replacement, handle=handle, place=place) for name, (handle, place) in found.items()}


class _Entry:
    """A directory's entry, under the path by which it was asked for."""

    def __init__(self, entry: os.DirEntry, path: str) -> None:
        self.entry, self.path = entry, path

    def __getattr__(self, name: str) -> Any:
        return getattr(self.entry, name)

    def __fspath__(self) -> str:
        return self.path


class _Entries(ExitStack):
    def __init__(self, entries: Iterator[_Entry]) -> None:
        super().__init__()
        self.entries = iter(list(entries))

    def __iter__(self) -> _Entries:
        return self

    def __next__(self) -> _Entry:
        return next(self.entries)
