"""What a script has given a name to: its data, vocabularies and settings, and the lines that speak of them."""

import linecache
import re
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from types import FrameType, ModuleType
from typing import Any

from torch import Tensor

from .editing import NAME
from .meter import METER

DEPTH, MOST_KEYS = 3, 40  # of a path; of a dict that holds settings or parts, and no vocabulary


def users_frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        if frame.f_code.co_filename in METER.files:
            yield frame
        frame = frame.f_back


def users_line(frame: FrameType) -> str | None:
    return next((f"{each.f_code.co_filename}:{each.f_lineno}" for each in users_frames(frame)), None)


def scopes_from(frame: FrameType) -> list[dict[str, Any]]:
    """As they are now, since a later fold may use the names again; and then the globals that are defined later."""
    frames = list(users_frames(frame))
    now = [dict(scope) for each in frames for scope in (each.f_globals, each.f_locals)]
    return now + [each.f_globals for each in frames]


def users_modules() -> dict[str, ModuleType]:
    """A vocabulary may stay in the file that gives the script only `encode`."""
    modules = ((name, each) for name, each in list(sys.modules.items()) if type(each) is ModuleType)
    return {name.rpartition(".")[2]: each for name, each in modules if vars(each).get("__file__") in METER.files}


def tensors_from(frame: FrameType) -> dict[str, Tensor]:
    """By name, as they are now."""
    named = (item for each in users_frames(frame) for item in list(each.f_locals.items()))
    return {name: value for name, value in named if isinstance(value, Tensor)}


def variables_in(scopes: list[dict[str, Any]]) -> dict[str, Any]:
    found, opened = dict[str, Any](), set[int]()
    queue = deque((name, value, 1) for scope in scopes for name, value in list(scope.items()))
    while queue:
        path, value, depth = queue.popleft()
        if path.startswith("_") or path in found:
            continue
        found[path] = value
        if depth < DEPTH and id(value) not in opened:
            opened.add(id(value))
            queue.extend((f"{path}.{name}", item, depth + 1) for name, item in list(_parts(value).items()))
    return found


def _parts(value: Any) -> dict:
    if isinstance(value, dict):
        return value if len(value) <= MOST_KEYS else {}
    if isinstance(value, ModuleType):
        return vars(value) if vars(value).get("__file__") in METER.files else {}
    if isinstance(value, type):
        return dict(vars(value)) if NAME in getattr(sys.modules.get(value.__module__), "__dict__", ()) else {}
    return {} if isinstance(value, Tensor) else getattr(value, "__dict__", {})


def lines_matching(pattern: str, after: str | None = None) -> list[str]:
    """As "file:line", in the user's files, or in those lines that follow one. Comments do not count."""
    lines = [(f"{file}:{n}", text) for file in list(METER.files) for n, text in enumerate(linecache.getlines(file), 1)]
    start = next((index for index, (place, _) in enumerate(lines, start=1) if place == after), 0)
    return [place for place, text in lines[start:] if re.search(pattern, text.partition("#")[0])]


def assignments_from(frame: FrameType) -> Iterator[tuple[Mapping[str, Any], str, str]]:
    """Those that wait for a call to return: the scope, the name and the line of each."""
    for each in users_frames(frame):
        file, number = each.f_code.co_filename, each.f_lineno
        if found := re.match(r"\s*(\w+)\s*=[^=]", linecache.getline(file, number)):
            yield each.f_locals, found[1], f"{file}:{number}"


def defined_at(path: str) -> str | None:
    """The line that assigns to it or, if none does, to what holds it."""
    for part in reversed(path.split(".")):
        name = re.escape(part.partition("(")[0])
        if lines := lines_matching(rf"(^|;)[\w\s,.]*\b{name}\b[\w\s,.:]*=(?!=)|def {name}\(|for .*\b{name}\b.* in "):
            return lines[0]
    return None
