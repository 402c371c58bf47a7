"""What a script has given a name to: its data, vocabularies and settings, and the lines that speak of them."""

import linecache
import re
import sys
from collections import deque
from collections.abc import Iterator
from types import FrameType, ModuleType
from typing import Any

from torch import Tensor

from .meter import METER
from .rewriting import NAME

DEPTH, MOST_KEYS = 3, 40  # of a path; of a dict that holds settings or parts, and no vocabulary


def scopes_from(frame: FrameType | None) -> Iterator[dict[str, Any]]:
    """Globals stay live, so that what is defined later is seen too."""
    while frame:
        if frame.f_code.co_filename in METER.files:
            yield from (frame.f_globals, dict(frame.f_locals))
        frame = frame.f_back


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


def lines_matching(pattern: str) -> list[str]:
    """As "file:line", in the user's files. Comments do not count."""
    lines = ((file, *line) for file in sorted(METER.files) for line in enumerate(linecache.getlines(file), start=1))
    return [f"{file}:{number}" for file, number, text in lines if re.search(pattern, text.partition("#")[0])]


def defined_at(path: str) -> str | None:
    """The line that assigns to it or, if none does, to what holds it."""
    for part in reversed(path.split(".")):
        name = re.escape(part.partition("(")[0])
        if lines := lines_matching(rf"(^|;)[\w\s,.]*\b{name}\b[\w\s,.:]*=(?!=)|def {name}\("):
            return lines[0]
    return None
