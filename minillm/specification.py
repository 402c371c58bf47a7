"""Hands the specification's folder to pytest, from wherever minillm is installed."""

import inspect
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pytest
lazy import torch  # `minillm exercises` does without it

_PACKAGE = Path(__file__).parent
_IS_WHEEL = (_PACKAGE / "spec").is_dir()  # a wheel holds the folder inside the package, and a clone beside it
FOLDER = (_PACKAGE if _IS_WHEEL else _PACKAGE.parent) / "spec"
PIECES = pytest.StashKey[Mapping[str, Any]]()


def run_pytest(options: Sequence[str], *plugins: object) -> int:
    if not _IS_WHEEL and sys.path[0] != str(FOLDER.parent):
        sys.path.insert(0, str(FOLDER.parent))
    plugin = "minillm.spec.support.plugin" if _IS_WHEEL else "spec.support.plugin"
    options = [_within_folder(option) for option in options]
    chosen = [] if any(option.startswith(str(FOLDER)) for option in options) else [str(FOLDER)]
    isolated = ["-c", os.devnull, f"--rootdir={FOLDER.parent}", f"--confcutdir={FOLDER}"]  # from the user's own tests
    return pytest.main(["-p", plugin, *isolated, *chosen, *options], plugins=list(plugins))


def _within_folder(option: str) -> str:
    """A chapter may be named as in a clone, such as spec/test_01_essentials.py, or by its file's name alone."""
    file, separator, test = option.partition("::")
    for home in (FOLDER.parent, FOLDER) if file.endswith(".py") or "/" in file else ():
        if (path := (home / file).resolve()).exists() and path.is_relative_to(FOLDER.resolve()):
            return f"{FOLDER / path.relative_to(FOLDER.resolve())}{separator}{test}"
    return option


def check_mine(pieces: Mapping[str, Any] | None = None) -> bool:
    """Judges the exercises that the caller has defined so far, or these. True if some are right and none is wrong."""
    namespace = inspect.stack(0)[1].frame.f_globals if pieces is None else pieces

    class Handover:
        def pytest_cmdline_main(self, config: pytest.Config) -> None:
            config.stash[PIECES] = namespace

    quiet = ["-qq", "-Wignore::pytest.PytestAssertRewriteWarning", "-pno:cacheprovider"]
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        return run_pytest(quiet, Handover()) == pytest.ExitCode.OK
