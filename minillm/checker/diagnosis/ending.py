"""Tells a script's own late errors from those that come of ending its loops early, or of this machine."""

import os
from pathlib import Path
from pickle import UnpicklingError
from traceback import FrameSummary, extract_tb

from torch import Tensor, nn

from ...probe.crash import one_line
from ...probe.script.meter import METER
from ...probe.script.shadow import MissingFolder
from ...probe.script.variables import lines_matching


def _users_frames(error: BaseException) -> list[FrameSummary]:
    return [frame for frame in extract_tb(error.__traceback__) if frame.filename in METER.files]


def place_of(error: BaseException) -> str | None:
    return next((f"{frame.filename}:{frame.lineno}" for frame in reversed(_users_frames(error))), None)


def told(error: BaseException) -> str:
    if isinstance(error, MissingFolder):
        return f"writes into {Path(error.filename).parent.name}/, which it never makes"
    if isinstance(error, UnpicklingError):
        return "loads a whole pickled object, which torch.load refuses without weights_only=False"
    return f"raised {one_line(error)}"


def is_the_scripts_own(error: BaseException) -> bool:
    if isinstance(error, MissingFolder):  # a shell command that would have made it was skipped
        return Path(error.filename).is_relative_to(os.getcwd()) and not lines_matching("mkdir |%cd ")
    if isinstance(error, AttributeError) and isinstance(error.obj, nn.Module):
        return not lines_matching(rf"\.{error.name}\b[^=(]*=(?!=)")  # or a later step might have set it
    if isinstance(error, AttributeError):  # a value that no round has set yet is None, or a number
        return isinstance(error.obj, str | tuple | list | dict | Tensor) or _is_in_the_model(error)
    if isinstance(error, UnpicklingError):
        return "weights_only" in str(error)
    is_a_wrong_call = isinstance(error, TypeError) and "argument" in str(error) and "()" in str(error)
    is_at_fault = _is_in_the_model(error) or (is_a_wrong_call and "NoneType" not in str(error))
    return is_at_fault and not isinstance(error, NameError)


def _is_in_the_model(error: BaseException) -> bool:
    return any(frame.name == "forward" for frame in _users_frames(error))
