"""Runs one claim on one piece, on all of its examples, and finds the smallest that fails."""

import _thread
import signal
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import pytest
import torch
from hypothesis import Phase, settings
from hypothesis.control import current_build_context

from .. import parts
from ..support.drawing import given
from .pieces import Call, Watched, stub_that_raised

SECONDS = 10  # for one example; a right piece needs a small part of one
SEARCH = 60  # examples that are spent on finding a smaller failure


@dataclass
class Attempt:
    call: Call
    error: BaseException | None


class Enough(BaseException):
    """Not an Exception, so that hypothesis lets it through."""


class Trial:
    def __init__(self, test, fixtures, name, piece):
        self.test, self.fixtures, self.watched = test, fixtures, Watched(name, piece)
        self.body = test.hypothesis.inner_test if hasattr(test, "hypothesis") else None
        self.attempts = []

    @property
    def failures(self):
        return [attempt for attempt in self.attempts if attempt.error]

    def run(self, until_failure=False):
        """A failure does not end it: to tell one mistake from another takes many examples."""

        def go_on(body, **arguments):
            error = self._attempt(body, arguments)
            if error and (until_failure or isinstance(error, TimeoutError) or stub_that_raised(error)):
                raise Enough

        torch.default_generator.manual_seed(0)  # so that a claim without drawn examples fails again as it did
        with self._in_place() as patch:
            if self.body:
                patch.setattr(self.test.hypothesis, "inner_test", lambda **drawn: go_on(self.body, **drawn))
                self.test(**self.fixtures)
            else:
                go_on(self.test, **self.fixtures)
        return self

    def smallest_failure(self):
        limit = len(self.attempts) + SEARCH

        def search(**drawn):
            if current_build_context().is_final:  # hypothesis would now report the failure in its own way
                raise Enough
            error = self._attempt(self.body, self.fixtures | drawn)
            if len(self.attempts) >= limit or isinstance(error, TimeoutError):
                raise Enough
            if error:
                raise ValueError

        if self.body and not isinstance(self.failures[-1].error, TimeoutError):
            with self._in_place(), suppress(Exception):  # the failures are on record
                settings(phases=[Phase.generate, Phase.shrink])(given(**self.test.strategies)(search))()
        # A crash on one odd size says less than the wrong numbers that the others give.
        return min(self.failures, key=lambda failure: (type(failure.error) is not AssertionError, failure.call.size))

    def _attempt(self, body, arguments):
        self.watched.last, error = Call(), None
        try:
            with _time_limit():
                body(**arguments)
        except (Exception, SystemExit) as raised:
            error = raised
        self.attempts.append(Attempt(self.watched.last, error))
        return error

    @contextmanager
    def _in_place(self):
        with pytest.MonkeyPatch.context() as patch, suppress(Enough):
            patch.setattr(parts, self.watched.name, self.watched)
            yield patch


@contextmanager
def _time_limit():
    """An endless loop is interrupted as by Ctrl-C, which works on every system."""
    is_late = threading.Event()
    timer = threading.Timer(SECONDS, lambda: (is_late.set(), _thread.interrupt_main()))
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores it
    timer.start()
    try:
        yield
    except KeyboardInterrupt as interrupt:
        if not is_late.is_set():
            raise
        raise TimeoutError(f"still running after {SECONDS} seconds").with_traceback(interrupt.__traceback__) from None
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, handler)
