"""Decides whether a failure is the piece's own, or comes from an earlier piece that it uses."""

import sys
from contextlib import contextmanager

import pytest

from .pieces import OURS, code_of, functions_of

TOOL = 4  # an id for sys.monitoring that neither Python nor hypothesis takes


def excuses(new_trial, pieces, broken):
    """Those of the broken pieces that the failing one uses, unless it fails with ours in their place too."""
    used = _used_by(new_trial(), pieces, broken)
    if not used:
        return []
    with replaced_by_ours(pieces, broken):
        if _used_by(new_trial(), pieces, broken):  # under another name, which could not be replaced
            return used
        failures = new_trial().run().failures
    # Ours may lack an argument or an attribute that the reader gave theirs, so a crash proves nothing.
    return [] if failures and all(type(failure.error) is AssertionError for failure in failures) else used


def _used_by(trial, pieces, broken):
    ran, monitoring = set(), sys.monitoring
    monitoring.use_tool_id(TOOL, "minillm")
    try:
        monitoring.register_callback(TOOL, monitoring.events.PY_START, lambda code, _: ran.add(code))
        for name in broken:
            for code in code_of(pieces[name]):
                monitoring.set_local_events(TOOL, code, monitoring.events.PY_START)
        trial.run(until_failure=True)
    finally:
        monitoring.free_tool_id(TOOL)
    return [name for name in broken if not ran.isdisjoint(code_of(pieces[name]))]


@contextmanager
def replaced_by_ours(pieces, broken):
    homes = [function.__globals__ for piece in pieces.values() for function in functions_of(piece)]
    with pytest.MonkeyPatch.context() as patch:
        for name in broken:
            for home in homes:
                if home.get(name) is pieces[name]:
                    patch.setitem(home, name, OURS[name])
        yield
