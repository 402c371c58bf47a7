"""What the tests of the command line share."""

import os
import subprocess
import sys
from pathlib import Path

import torch

import minillm

ADDER = "train seq2seq sums.txt --width 8 --hidden 8 --batch 16 --steps 3"
WRITER = "train lm text.txt --width 8 --hidden 8 --context 8 --batch 4 --steps 3"
TRANSFORMER = f"{ADDER} --arch transformer --heads 2"
STORED = Path(__file__).parent / "stored"


def weights_in(path):
    return torch.cat([weight.flatten() for weight in minillm.load(path)[0].parameters()])


def start(command, *more, launcher="", **environment):
    """Starts the command in a process of its own."""
    home = str(Path(minillm.__file__).parent.parent)
    return subprocess.Popen(
        [sys.executable, *launcher.split(), "-m", "minillm", *command.split(), *more],
        env=os.environ | {"PYTHONPATH": home} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
    )


def finish(process):
    out, err = process.communicate()
    assert process.returncode == 0, err
    return out
