"""What an editor sees of the package."""

import subprocess
import sys
from pathlib import Path

import pytest

import minillm


def test_every_public_name_can_be_imported_and_no_misspelt_one():
    assert all(callable(getattr(minillm, name)) for name in minillm.__all__)
    assert not hasattr(minillm, "genrate")


@pytest.mark.slow
def test_mypy_sees_the_public_names_with_their_types(folder, monkeypatch):
    pytest.importorskip("mypy")
    monkeypatch.setenv("MYPYPATH", str(Path(minillm.__file__).parent.parent))
    lines = ["import minillm", "minillm.genrate", "minillm.LMConfig(width='wide')"]
    program = "\n".join(lines + [f"minillm.{name}" for name in minillm.__all__])
    command = [sys.executable, "-m", "mypy", "--no-site-packages", "--follow-imports=silent", "-c", program]

    errors = subprocess.run(command, capture_output=True, text=True).stdout.splitlines()[:-1]

    assert [error.split(":")[1] for error in errors] == ["2", "3"], errors
