"""The claims, and the tests that state them."""

import tomllib
from importlib import import_module
from pathlib import Path

import pytest

claim = pytest.mark.claim
FOLDER = Path(__file__).parent.parent
TUTORIALS = ["printouts", "errata_decoder", "errata_peek_data", "errata_peek_model", "experiments"]  # in reading order


def claims():
    return tomllib.loads((FOLDER / "claims.toml").read_text(encoding="utf-8"))


def is_tooling(path):
    return path.parent.name in ("tools", "benchmarks")


def reading_place(path):
    """Sorts the lessons first, then the tutorials' chapters, then the tooling."""
    name = path.stem.removeprefix("test_")
    return is_tooling(path), TUTORIALS.index(name) if name in TUTORIALS else -1, name


def chapters():
    """Those that state claims."""
    files = [*FOLDER.glob("test_*.py"), *FOLDER.glob("t*/test_*.py")]
    paths = sorted((path for path in files if b"\n@claim(" in path.read_bytes()), key=reading_place)
    names = (".".join(path.relative_to(FOLDER).with_suffix("").parts) for path in paths)
    return [import_module(f"..{name}", __package__) for name in names]


def statements(chapter):
    """(claim id, test) for each claim that the chapter states, in reading order."""
    tests = [test for name, test in vars(chapter).items() if name.startswith("test_")]
    marks = [(mark, test) for test in tests for mark in getattr(test, "pytestmark", []) if mark.name == "claim"]
    return [(id, test) for mark, test in marks for id in mark.args]


def sentence(name):
    """A test's name, as the sentence that it is."""
    words = name.removeprefix("test_").replace("_", " ")
    return words[0].upper() + words[1:]
