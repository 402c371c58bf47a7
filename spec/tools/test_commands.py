"""What the commands print, and what they refuse."""

import math
from pathlib import Path

import pytest
import torch
from rich.cells import cell_len

import minillm
from minillm.cli.guards import choose_device

from .commands import ADDER, STORED, WRITER, finish, start


def test_an_adder_learns_and_answers_however_the_question_is_typed(cli):
    lines = [f"{a}+{b}={a + b}\n" for a in range(4) for b in range(4)]
    Path("few.txt").write_text("".join(lines), encoding="utf-8")
    Path("more.txt").write_text("".join(lines) + "".join(f"{n}+4={n + 4}\n" for n in range(4)), encoding="utf-8")

    trained = cli("train seq2seq more.txt --val few.txt --recipe tutorial --hidden 32 --rate 0.03 --steps 70 --json")

    assert (trained.json["exact_match"], trained.json["overlap"]) == (1, 16)
    assert "16 of 16 validation questions are also in the training data" in trained.err
    assert cli("generate seq2seq.pt 1+2 ３＋３ 2+2=", " 1 + 0 ").out == "3\n6\n4\n1\n"
    assert cli("generate seq2seq.pt", stdin="\ufeff1+2\r\n\r\n３＋３".encode()).out == "3\n6\n"


def test_a_language_model_learns_and_its_text_prints_as_typed(cli):
    cli("train lm text.txt --width 16 --context 8 --batch 8 --steps 60")

    written = cli("generate lm.pt 地上霜 --temperature 0 --max-new-tokens 13")

    assert (written.out, written.err) == ("地上霜。[red] $x$\n床前\n", "")


def test_sampling_follows_the_seed(cli):
    cli(WRITER)
    first, again, other = (cli(f"generate lm.pt 床 --max-new-tokens 20 --seed {seed}").out for seed in (1, 1, 2))
    assert first == again != other


def test_the_tutorials_random_token_model_continues_ids(cli):
    assert cli("train lm --recipe tutorial --steps 1 --json").json["loss"] > math.log(1000) + 4
    written = cli("generate lm.pt --max-new-tokens 3", "643, 749").out.split()
    assert (written[:2], len(written)) == (["643", "749"], 5)
    cli("generate lm.pt 1000").assert_refused("ids below 1000")


@pytest.mark.parametrize("recipe", ["fast", "tutorial"])
@pytest.mark.parametrize(("command", "file"), [(ADDER, "sums.txt"), (WRITER, "text.txt")])
def test_eval_repeats_the_figures_that_training_reported(cli, command, file, recipe):
    trained = cli(f"{command} --val {file} --recipe {recipe} --out m.pt --json").json
    evaluated = cli(f"eval m.pt {file} --json").json
    assert evaluated == pytest.approx({name: trained[name] for name in evaluated}, rel=1e-5)
    assert trained["overlap"] > 0


@pytest.mark.parametrize("command", [ADDER, WRITER, "ablate sums.txt --steps 1"])
def test_piped_tables_are_plain_and_fit_80_columns(cli, command):
    done = cli(command)
    assert done.status == 0
    assert 0 < max(map(cell_len, done.out.splitlines())) <= 80
    assert "\x1b" not in done.out + done.err


def test_the_default_device_is_one_that_works(monkeypatch, capsys):
    def no_kernel_image(_):
        raise RuntimeError("no kernel image is available for execution on the device")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "set_device", no_kernel_image)

    assert choose_device(None).type == "cpu"
    assert "no kernel image" in capsys.readouterr().err


@pytest.mark.slow
def test_the_fast_ablation_tells_how_soon_each_model_got_there(cli):
    Path("echo.txt").write_text("".join(f"{n}={n % 10}\n" for n in range(300)), encoding="utf-8")

    rows = [line.split() for line in cli("ablate echo.txt --recipe fast --steps 30").out.splitlines()]

    assert [row[0] for row in rows if row[-1] in ("10", "20", "30")] == ["plain", "reversed", "peek"]


def test_check_exits_with_the_verdict(cli):
    Path("models.py").write_text(
        "from torch import nn\n"
        "class Peeker(nn.Embedding):\n"
        "    def forward(self, ids):\n"
        "        print('noise')\n"
        "        return super().forward(ids).flip(1).cumsum(1)\n"
        "model = Peeker(9, 9)\n",
        encoding="utf-8",
    )
    done = cli("check models.py:model --json")
    assert done.status == 1
    assert done.out.startswith("{") and "models.py:5" in done.out


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (f"{ADDER} --out sums.txt --overwrite", "sums.txt: cannot be an output"),
        (f"{ADDER} --out nowhere/m.pt", "nowhere/m.pt: cannot be written"),
        (f"{ADDER} --out . --overwrite", "not a plain file"),
        (f"{ADDER} --out m.png --plot m.png", "cannot be an output"),
        (f"{ADDER} --plot text.txt", "must end in .png"),
        (f"{ADDER} --out text.txt", "text.txt: exists already"),
        (f"{ADDER} --resume", "minillm: seq2seq.pt: "),
        (f"{ADDER} --device cuda:99", "no device cuda:99"),
        (f"{ADDER} --device gpu", "cpu, cuda or cuda:N"),
        (f"{ADDER} --steps 0", "--steps: must be from 1"),
        (f"{ADDER} --heads 2", "for a language model"),
        (f"{WRITER} --heads 3", "cannot be divided among 3 heads"),
        (f"{WRITER} --width 100000", "parameters must be"),
        (f"{WRITER} --context 999", "text.txt: too little text"),
        (f"{WRITER} --val sums.txt", "sums.txt, line 1: the character"),
        ("train lm missing.txt", "minillm: missing.txt: "),
        ("eval sums.txt sums.txt", "sums.txt: not a minillm checkpoint"),
        ("generate adder.pt 1+1 1-1", "prompt 2: the character '-'"),
        ("generate adder.pt 1²+1", "the character '²'"),
        ("generate adder.pt 100+100", "has 7 characters, but at most 5 fit"),
        ("generate adder.pt 1+1=2", "'='"),
        ("generate adder.pt 1+1 --top-k 2", "no sampling options"),
        ("generate adder.pt", "no prompt"),
    ],
)
def test_bad_input_gets_one_line_and_changes_no_file(cli, folder, command, cause):
    Path("adder.pt").write_bytes((STORED / "seq2seq-1.pt").read_bytes())
    before = {path: path.read_bytes() for path in folder.iterdir()}

    cli(command).assert_refused(cause)

    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.slow
@pytest.mark.parametrize("command", ["train lm 诗$^$.txt --steps 3 --context 8", "ablate sums.txt --steps 1"])
def test_plots_are_drawn_whatever_the_files_name(cli, command):
    pytest.importorskip("matplotlib")
    Path("text.txt").rename("诗$^$.txt")
    assert cli(f"{command} --plot 图.png").status == 0
    assert Path("图.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_an_ascii_locale_changes_nothing(folder):
    Path("text.txt").rename("诗.txt")
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}

    table = finish(start(WRITER.replace("text.txt", "诗.txt"), "--out", "模型.pt", **ascii_only))

    assert "Saved in 模型.pt" in table
    assert "霜" in minillm.load("模型.pt")[1].characters
    assert finish(start("generate 模型.pt 床前", **ascii_only)) == finish(start("generate 模型.pt 床前"))


@pytest.mark.slow
@pytest.mark.parametrize(("command", "unwanted"), [("--help", "torch"), ("trace lm", "numba")])
def test_short_commands_import_only_what_they_need(command, unwanted):
    _, log = start(command, launcher="-X importtime").communicate()
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "minillm.cli.options" in imported
    assert unwanted not in imported


@pytest.mark.slow
def test_the_demo_answers_the_peek_tutorials_sums_and_leaves_no_file(cli, folder):
    before = set(folder.iterdir())
    rows = [line.split() for line in cli("demo").out.splitlines()]
    assert ["829+33", "862", "862"] in rows
    assert set(folder.iterdir()) == before
