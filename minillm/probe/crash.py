"""The border between the user's code and ours. What theirs raises is a finding; what ours raises is our bug."""

from collections.abc import Iterator
from contextlib import contextmanager

from .operations import is_raised_on_purpose, raised_at


class Refusal(ValueError):
    """Our own stand-in for a call of theirs does not take this input."""


class Crash(Exception):
    def __init__(self, error: BaseException) -> None:
        super().__init__(one_line(error))
        self.error, self.location = error, raised_at(error)
        self.is_a_refusal = is_raised_on_purpose(error) or isinstance(error, SystemExit | Refusal)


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
