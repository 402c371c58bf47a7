"""A text may be encoded by millions of tiny operations, and each is five times slower under a mode."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from threading import current_thread, main_thread
from typing import Any

import torch

IDLE_OPERATIONS = 1000  # in a row
TOOL = 4  # one of the ids that sys.monitoring keeps for no debugger or profiler


class Doze:
    """Switches all modes off while the script only repeats calls that have needed none. Any other call ends that."""

    def __init__(self) -> None:
        self.idle, self.is_listening = 0, False
        self.modes_off: Any = None

    def note_idle_operation(self) -> None:
        """A first run of them starts the listening for new calls, and a run without any such starts the doze."""
        self.idle += 1
        if self.idle < IDLE_OPERATIONS:
            return
        if not self.is_listening:
            sys.monitoring.restart_events()
            sys.monitoring.set_events(TOOL, sys.monitoring.events.CALL)
        elif torch.get_default_device().type == "cpu":  # any other is kept up by a mode
            (switch := torch._C.DisableTorchFunction()).__enter__()
            self.modes_off = switch
        self.idle, self.is_listening = 0, True

    def start_afresh(self) -> None:
        """A mode was needed, so the calls that led here must be watched when they come again."""
        if self.is_listening:
            sys.monitoring.set_events(TOOL, sys.monitoring.events.NO_EVENTS)
        self.idle, self.is_listening = 0, False

    def _on_new_call(self, *_: Any) -> object:
        if current_thread() is main_thread():
            if self.modes_off:
                self.modes_off.__exit__(None, None, None)
            self.idle, self.modes_off = 0, None
        return sys.monitoring.DISABLE  # from now on this call costs nothing

    @contextmanager
    def allowed(self) -> Iterator[None]:
        sys.monitoring.use_tool_id(TOOL, "minillm")
        sys.monitoring.register_callback(TOOL, sys.monitoring.events.CALL, self._on_new_call)
        try:
            yield
        finally:
            sys.monitoring.free_tool_id(TOOL)


DOZE = Doze()
