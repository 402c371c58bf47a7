"""`minillm spec`: hands the specification's folder to pytest, from wherever minillm is installed."""

import os
import sys
from argparse import Namespace
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent


def run(args: Namespace) -> int:
    if (PACKAGE / "spec").is_dir():  # a wheel holds it inside the package, and a clone beside it
        folder, name = PACKAGE / "spec", "minillm.spec"
    else:
        folder, name = PACKAGE.parent / "spec", "spec"
        sys.path.insert(0, str(folder.parent))
    options = [_within(folder, option) for option in args.options]
    chosen = [] if any(option.startswith(str(folder)) for option in options) else [str(folder)]
    isolated = ["-c", os.devnull, f"--rootdir={folder.parent}", f"--confcutdir={folder}"]  # from the user's own tests
    cache = f"--override-ini=cache_dir={Path.cwd() / '.pytest_cache'}"
    return pytest.main(["-p", f"{name}.support.plugin", *isolated, cache, *chosen, *options])


def _within(folder: Path, option: str) -> str:
    """A chapter may be named as in a clone, such as spec/test_01_essentials.py, or by its file's name alone."""
    file, separator, test = option.partition("::")
    for home in (folder.parent, folder) if file.endswith(".py") or "/" in file else ():
        if (path := (home / file).resolve()).exists() and path.is_relative_to(folder.resolve()):
            return f"{folder / path.relative_to(folder.resolve())}{separator}{test}"
    return option
