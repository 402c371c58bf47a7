"""The claims, and the tests that state them."""

import tomllib
from importlib import import_module
from pathlib import Path

import pytest

claim = pytest.mark.claim
FOLDER = Path(__file__).parent


def claims():
    return tomllib.loads((FOLDER / "claims.toml").read_text(encoding="utf-8"))


def chapters():
    return [import_module(f".{path.stem}", __package__) for path in sorted(FOLDER.glob("test_*.py"))]


def statements(chapter):
    """(claim id, test) for each claim that the chapter states, in reading order."""
    tests = [test for name, test in vars(chapter).items() if name.startswith("test_")]
    marks = [(mark, test) for test in tests for mark in getattr(test, "pytestmark", []) if mark.name == "claim"]
    return [(id, test) for mark, test in marks for id in mark.args]
