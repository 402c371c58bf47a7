import io
import json
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from minillm.cli import main
from minillm.data import sums

pytest.register_assert_rewrite(f"{__package__}.scripts")


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    def assert_refused(self, cause):
        """Exit status 2 and a single line, so no training has started."""
        assert (self.status, self.out, self.err.count("\n")) == (2, "", 1), self.err
        assert cause in self.err


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A working directory that holds sums.txt and text.txt."""
    monkeypatch.chdir(tmp_path)
    Path("sums.txt").write_text("".join(f"{q}={a}\n" for q, a in sums(200, digits=2)), encoding="utf-8")
    Path("text.txt").write_text("床前明月光，疑是地上霜。[red] $x$\n" * 40, encoding="utf-8")
    return tmp_path


@pytest.fixture
def cli(folder, capsys, monkeypatch, device):
    """`cli("eval lm.pt text.txt")` runs a command in this process. Further arguments are passed unsplit."""

    def run(command, *more, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin), encoding="ascii"))
        name, *rest = command.split()
        on_device = [] if name in ("trace", "check", "exercises") else [f"--device={device}"]
        return Outcome(main([name, *on_device, *rest, *more]), *capsys.readouterr())

    return run
