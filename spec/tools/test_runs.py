"""A run survives being stopped, killed or starved of disk, and can be shared among processes."""

import errno
import itertools
import json
import os
import random
import signal
import sys
import time
from pathlib import Path

import pytest
import torch

import minillm
from minillm.cli import train
from minillm.training.optimizer import Optimizer

from .commands import ADDER, STORED, TRANSFORMER, WRITER, finish, start, weights_in


@pytest.fixture
def after_step(monkeypatch):
    """`after_step(n, act)` calls `act(optimizer)` once the nth update has been made."""
    step = Optimizer.step

    def arrange(n, act):
        def stepped(self, steps_done, scale):
            step(self, steps_done, scale)
            if steps_done + 1 == n:
                act(self)

        monkeypatch.setattr(Optimizer, "step", stepped)

    return arrange


def step_in(path):
    return torch.load(path, weights_only=True)["training"]["progress"]["step"]


@pytest.mark.parametrize(
    "command",
    [
        f"{ADDER} --steps 54",
        f"{WRITER} --steps 54",
        f"{WRITER} --recipe tutorial --steps 54",
        f"{TRANSFORMER} --steps 54",
    ],
)
def test_ctrl_c_saves_and_resuming_ends_where_an_unbroken_run_does(command, cli, after_step):
    unbroken = cli(f"{command} --device cpu --out unbroken.pt --json").json
    after_step(52, lambda _: signal.raise_signal(signal.SIGINT))

    assert cli(f"{command} --device cpu --out m.pt").status == 130
    assert step_in("m.pt") == 52
    resumed = cli(f"{command} --device cpu --out m.pt --resume --json").json

    assert torch.equal(weights_in("m.pt"), weights_in("unbroken.pt"))
    assert resumed["history"] == unbroken["history"]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (f"{ADDER} --seed 1", "another recipe, seed or size"),
        (f"{ADDER} --hidden 9", "another recipe, seed or size"),
        (f"{ADDER} --steps 2", "at step 3 already"),
        (f"{ADDER} --val other.txt", "other data"),
        ("train seq2seq other.txt", "other data"),
        (WRITER, "holds no lm run"),
    ],
)
def test_a_run_resumes_only_as_it_was_started(command, cause, cli):
    cli(f"{ADDER} --out m.pt")
    Path("other.txt").write_text("0+00=0\n00+1=1\n2+00=2\n", encoding="utf-8")
    cli(f"{command} --out m.pt --resume").assert_refused(cause)


def test_a_model_is_replaced_only_when_told_to(cli):
    cli(ADDER)
    cli(f"{ADDER} --steps 1").assert_refused("exists already")
    assert step_in("seq2seq.pt") == 3
    cli(f"{ADDER} --steps 1 --overwrite")
    assert step_in("seq2seq.pt") == 1


@pytest.mark.parametrize("again", ["--overwrite --seed 1", "--resume"])
def test_a_finished_model_stays_until_its_successor_has_finished(again, cli, folder, after_step, monkeypatch):
    for name in ("m.pt", "unbroken.pt"):
        cli(f"{ADDER} --device cpu --out {name}")
    cli(f"{ADDER} --device cpu --out unbroken.pt --steps 9 {again}")
    finished, files = Path("m.pt").read_bytes(), set(folder.iterdir())
    monkeypatch.setattr(train, "SAVE_EVERY", -1)

    for step, options in [(5, again), (7, f"{again} --resume")]:
        after_step(step, lambda _: signal.raise_signal(signal.SIGINT))
        assert cli(f"{ADDER} --device cpu --out m.pt --steps 9 {options}").status == 130
        assert Path("m.pt").read_bytes() == finished
    cli("train seq2seq sums.txt --device cpu --out m.pt --resume")

    assert torch.equal(weights_in("m.pt"), weights_in("unbroken.pt"))
    assert set(folder.iterdir()) == files


def test_a_second_run_on_the_same_name_is_refused_at_once(cli, after_step):
    second = []
    Path("alias.pt").symlink_to("lm.pt")
    after_step(1, lambda _: second.extend(cli(f"{WRITER} --overwrite --out {name}") for name in ("lm.pt", "alias.pt")))

    assert cli(WRITER).status == 0

    for outcome in second:
        outcome.assert_refused("another run is saving there")
    assert len(second) == 2


@pytest.mark.parametrize("refusals, status, saved_in", [(3, 0, "seq2seq.pt"), (10**9, 2, "seq2seq.pt.unfinished")])
def test_a_checkpoint_that_another_program_holds_open_loses_no_run(refusals, status, saved_in, cli, monkeypatch):
    replace, attempts = os.replace, itertools.count()

    def as_on_windows(new, old):
        if Path(old).name == "seq2seq.pt" and next(attempts) < refusals:
            raise PermissionError(errno.EACCES, "Access is denied")
        replace(new, old)

    monkeypatch.setattr(os, "replace", as_on_windows)
    monkeypatch.setattr(train, "SAVE_EVERY", -1)
    monkeypatch.setattr("minillm.jobs.storage.HELD_OPEN", 0.2)

    assert cli(ADDER).status == status
    assert step_in(saved_in) == 3


def test_saving_again_keeps_a_checkpoints_permissions(cli):
    cli(ADDER)
    Path("seq2seq.pt").chmod(0o600)
    private = Path("seq2seq.pt").stat().st_mode
    cli(f"{ADDER} --steps 4 --resume")
    assert (step_in("seq2seq.pt"), Path("seq2seq.pt").stat().st_mode) == (4, private)


@pytest.mark.parametrize(("save_every", "cause"), [(-1, "weights became NaN"), (99, "loss became nan at step 3")])
def test_nan_stops_the_run_and_is_never_saved(save_every, cause, cli, after_step, monkeypatch):
    cli(f"{ADDER} --steps 1")
    monkeypatch.setattr(train, "SAVE_EVERY", save_every)
    after_step(2, lambda optimizer: optimizer.by_adam[0][0].data.fill_(torch.nan))

    cli(f"{ADDER} --steps 5 --resume").assert_refused(cause)

    assert weights_in("seq2seq.pt").isfinite().all()


def test_a_full_disk_leaves_the_last_checkpoint_and_no_litter(cli, folder, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    cli(ADDER)
    before = {path: path.read_bytes() for path in folder.iterdir()}
    monkeypatch.setattr(os, "fsync", full)

    failed = cli(f"{ADDER} --steps 4 --resume")

    assert (failed.status, failed.err.splitlines()[-1]) == (2, f"minillm: seq2seq.pt: {os.strerror(errno.ENOSPC)}")
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the limit on memory is set in Linux's way")
@pytest.mark.parametrize("size", ["--context 20000", "--batch 10000000 --width 512", "--width 7000"])
def test_a_size_that_does_not_fit_in_memory_gets_one_line(size, folder):
    Path("long.txt").write_text("".join(random.Random(0).choices("abcdefgh", k=10**6)), encoding="utf-8")
    limit = "import resource; resource.setrlimit(resource.RLIMIT_DATA, (1_200_000_000,) * 2)"
    Path("sitecustomize.py").write_text(limit, encoding="utf-8")
    path = os.pathsep.join([str(folder), str(Path(minillm.__file__).parent.parent)])

    process = start(f"train lm long.txt --device cpu {size}", PYTHONPATH=path)
    _, err = process.communicate()

    assert (process.returncode, err.count("\n")) == (2, 1) and "does not fit in memory" in err


@pytest.mark.parametrize("damage", [lambda whole: whole[:-100], lambda whole: whole[:999] + b"?" * 99 + whole[1098:]])
def test_a_cut_or_damaged_checkpoint_is_refused(damage, cli):
    Path("m.pt").write_bytes(damage((STORED / "lm-1.pt").read_bytes()))
    cli("generate m.pt a").assert_refused("m.pt: not a minillm checkpoint, or cut short or damaged")


@pytest.mark.parametrize(
    ("kind", "file", "prompt", "result"),
    [("lm", "text.txt", "床前", "床前明月光"), ("seq2seq", "sums.txt", "1+2", "3")],
)
def test_checkpoints_of_format_1_still_open_answer_and_resume(kind, file, prompt, result, cli):
    """The two stored files are never made again: they stand for everybody's."""
    Path("m.pt").write_bytes((STORED / f"{kind}-1.pt").read_bytes())
    Path(file).write_bytes((STORED / file).read_bytes())
    greedy = "--temperature 0 --max-new-tokens 3" if kind == "lm" else ""
    steps = step_in("m.pt")

    assert cli(f"generate m.pt {prompt} {greedy}").out == f"{result}\n"
    assert cli(f"train {kind} {file} --out m.pt --resume --steps {steps + 1} --json").json["steps"] == steps + 1
    assert minillm.load("m.pt")[0].config == minillm.load(STORED / f"{kind}-1.pt")[0].config


@pytest.mark.slow
def test_twenty_kills_at_random_moments_lose_nothing(folder):
    """Each process saves at every step, so that many kills land in the middle of a save."""
    command = f"{ADDER} --device cpu --steps 600"
    Path("sitecustomize.py").write_text(
        "from minillm.cli import train\ntrain.SAVE_EVERY, train.SAVE_SHARE = 0, 1e9\n",
        encoding="utf-8",
    )
    finish(start(f"{command} --out unbroken.pt"))
    checkpoint, draw, reached = Path("seq2seq.pt"), random.Random(0), [0]
    path = os.pathsep.join([str(folder), str(Path(minillm.__file__).parent.parent)])

    for _ in range(20):
        stamp = checkpoint.exists() and checkpoint.stat().st_mtime_ns
        process = start(command, *["--resume"] * checkpoint.exists(), PYTHONPATH=path)
        while process.poll() is None and stamp == (checkpoint.exists() and checkpoint.stat().st_mtime_ns):
            time.sleep(0.002)
        time.sleep(draw.uniform(0, 0.05))
        process.kill()
        process.communicate()
        reached.append(step_in(checkpoint))
    finish(start(f"{command} --resume"))

    assert reached == sorted(set(reached)) and reached[-1] < 600
    assert torch.equal(weights_in(checkpoint), weights_in("unbroken.pt"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "command", [f"{ADDER} --batch 7", f"{WRITER} --batch 5", f"{ADDER} --batch 1", f"{TRANSFORMER} --batch 7"]
)
def test_two_processes_match_one_also_when_the_batch_divides_unevenly(command, folder):
    """The optimizer's moments average the gradients, so they show a wrong scale, which the weights would not."""
    command += " --device cpu --float32 --json"
    torchrun = (
        f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {29600 + os.getpid() % 999}"
    )
    one = json.loads(finish(start(f"{command} --out one.pt")))
    two = json.loads(finish(start(f"{command} --out two.pt", launcher=torchrun, GLOO_SOCKET_IFNAME="lo")))

    moments = [torch.load(name, weights_only=True)["training"]["progress"]["moments"] for name in ("one.pt", "two.pt")]
    torch.testing.assert_close(*moments, atol=1e-5, rtol=1e-3)
    assert (two["tokens"], two["correct_tokens"]) == (one["tokens"], one["correct_tokens"])
    assert two["loss"] == pytest.approx(one["loss"], rel=1e-4)
    assert two["history"][0]["loss"] == pytest.approx(one["history"][0]["loss"], rel=1e-4)
