"""The border between the user's code and ours. What theirs raises is a finding; what ours raises is our bug."""

from collections.abc import Iterator
from contextlib import contextmanager

from .operations import raised_at


class Crash(Exception):
    def __init__(self, error: BaseException) -> None:
        super().__init__(one_line(error))
        self.error, self.location = error, raised_at(error)


@contextmanager
def their_code() -> Iterator[None]:
    try:
        yield
    except Crash:
        raise
    except (Exception, SystemExit) as error:
        raise Crash(error) from error


def one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
