"""`--mine` passes right pieces in any style, and fails each mistake in the piece that has it."""

import io
import re
import signal
import tomllib
from contextlib import redirect_stdout
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

import minillm
from minillm.specification import run_pytest

from ..mine import trial
from ..mine.pieces import SHEET
from ..support.ledger import claims
from .commands import finish, start

SOLUTIONS = Path(__file__).parent / "solutions"
MISTAKES = tomllib.loads((SOLUTIONS / "mistakes.toml").read_text(encoding="utf-8"))
TRANSFORMER = list(SHEET)[: list(SHEET).index("DecoderLM") + 1]


def solution(name, *mistakes):
    text = (SOLUTIONS / f"{name}.py").read_text(encoding="utf-8")
    for mistake in map(MISTAKES.get, mistakes):
        assert text.count(mistake["right"]) == 1
        text = text.replace(mistake["right"], mistake["wrong"])
    return text


def verdicts_in(output):
    return dict(re.findall(rf"^({'|'.join(SHEET)})  +(.*)", output, re.MULTILINE))


def grade(text, *options, only=()):
    """The exit status, each piece's verdict, and the report on one line."""
    Path("mine.py").write_text(text, encoding="utf-8")
    chosen = ["-k", " or ".join(f"[{piece}]" for piece in only)] if only else []
    with redirect_stdout(io.StringIO()) as output:
        status = run_pytest(["--mine=mine.py", "-qq", "-pno:cacheprovider", *chosen, *options])
    return status, verdicts_in(output.getvalue()), " ".join(output.getvalue().split())


def test_the_exercises_are_written_once_and_never_over_a_file(cli):
    assert "minillm spec --mine=mine.py" in cli("exercises mine.py").out
    assert Path("mine.py").read_text(encoding="utf-8").count("raise NotImplementedError\n") == 16 + 5
    Path("mine.py").write_text("my work", encoding="utf-8")

    cli("exercises mine.py").assert_refused("mine.py exists already")
    cli("exercises sums.txt").assert_refused("name a .py file")
    assert Path("mine.py").read_text(encoding="utf-8") == "my work"


def test_every_piece_has_a_claim_and_every_such_claim_a_piece():
    assert {entry["piece"] for entry in claims().values() if "piece" in entry} == set(SHEET)


@pytest.mark.slow
def test_an_empty_sheet_is_no_pass(cli):
    cli("exercises empty.py")

    status, verdicts, report = grade(Path("empty.py").read_text(encoding="utf-8"))

    assert (status, verdicts) == (5, dict.fromkeys(SHEET, "not written yet"))
    assert "Write next: causal_mask" in report


@pytest.mark.slow
@pytest.mark.parametrize("style", ["plain", "by_hand", "built_in"])
def test_a_right_solution_passes_in_any_style(style, folder):
    assert grade(solution(style))[:2] == (0, dict.fromkeys(SHEET, "right"))


STORED = {
    "flat": {
        "self.mix = random_parameter(width, width)": "self.mix = random_parameter(width * width)",
        "@ self.mix": "@ self.mix.view(x.size(-1), -1)",
        "self.table = random_parameter(vocab_size, width)": "self.table = random_parameter(vocab_size * width)",
        "x = self.table[ids]": "table = self.table.reshape(len(self.offset), -1)\n        x = table[ids]",
        "self.table.T": "table.T",
    },
    "in one buffer": {
        "self.up = random_parameter(width, 4 * width)": "self.both = random_parameter(4 * width * (width + 1))",
        "self.up_bias = nn.Parameter(torch.zeros(4 * width))": "self.cut = 4 * width",
        "self.up + self.up_bias": "self.both[self.cut :].view(-1, self.cut) + self.both[: self.cut]",
    },
    "as a logarithm": {"* gain +": "* gain.exp() +"},
    "before a softplus": {"* gain +": "* (nn.functional.softplus(gain) / math.log(2)) +"},
}


@pytest.mark.slow
@pytest.mark.parametrize("form", STORED)
def test_a_weight_may_be_stored_in_another_form_and_a_mistake_still_shows(form, folder):
    text, pieces = solution("by_hand"), TRANSFORMER[-4:]
    for usual, other in STORED[form].items():
        assert text.count(usual) == 1
        text = text.replace(usual, other)

    assert grade(text, only=pieces)[0] == 0
    assert grade(text.replace("centred.square()", "x.square()"), only=pieces)[1]["Block"] == "wrong"


@pytest.mark.slow
@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_fails_in_its_own_piece_and_no_other(name, folder):
    piece = MISTAKES[name]["piece"]
    users = TRANSFORMER[TRANSFORMER.index(piece) :] if piece in TRANSFORMER else [piece]

    status, verdicts, report = grade(solution(MISTAKES[name]["solution"], name), only=users)

    assert (status, [other for other, verdict in verdicts.items() if verdict == "wrong"]) == (1, [piece])
    assert re.search(rf"Fix first: {piece}, at mine.py:\d+ Claim .* Input .* Result .* Tutorial", report)
    assert MISTAKES[name].get("says", "") in report


@pytest.mark.slow
def test_a_piece_waits_for_one_that_it_uses_unless_it_has_a_mistake_of_its_own(folder):
    text = solution("plain", "attention-unscaled", "block-without-second-residual")

    _, verdicts, _ = grade(text, "--junitxml=marks.xml", only=TRANSFORMER)

    expected = ["wrong", "waits for attention", "right", "wrong", "waits for attention"]
    assert list(verdicts.values()) == ["right"] * 4 + expected
    failed = ElementTree.parse("marks.xml").findall(".//testcase[failure]")
    assert [case.find(".//property[@name='piece']").get("value") for case in failed] == ["attention", "Block"]
    assert "without its second residual" in " ".join(failed[1].find("failure").text.split())


@pytest.mark.slow
def test_ours_never_stands_in_for_a_piece_that_is_not_written(folder):
    text = solution("plain") + "\ndef attention(q, k, v):\n    raise NotImplementedError\n"

    status, verdicts, _ = grade(text, only=["causal_mask", "attention", "SelfAttention"])

    assert (status, list(verdicts.values())) == (0, ["right", "not written yet", "waits for attention"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "body, says",
    [
        ("pass", "saw None returned, should be a Tensor"),
        ("raise SystemExit", "Line mine.py:3: raise SystemExit"),
        ("assert T < 0, 'odd'", "AssertionError: odd Line mine.py:3"),
        ("return torch.zeros(T, T, dtype=int).softmax(0)", "not implemented"),
        ("while True: pass", "still running after 0.5 seconds"),
    ],
)
def test_a_piece_that_crashes_exits_or_never_ends_is_wrong(body, says, folder, monkeypatch, request):
    monkeypatch.setattr(trial, "SECONDS", 0.5)
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)  # as in a job that a shell runs in the background
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))

    status, verdicts, report = grade(f"import torch\ndef causal_mask(T):\n    {body}\n")

    assert (status, verdicts["causal_mask"]) == (1, "wrong")
    assert says in report


@pytest.mark.slow
def test_a_file_that_cannot_be_loaded_is_refused_with_its_line(folder, capsys):
    assert grade("import torch\nundefined\n")[0] == 4
    assert "mine.py, line 2: loading it raised NameError" in capsys.readouterr().err


@pytest.mark.slow
def test_some_of_a_pieces_claims_do_not_make_it_right(folder):
    assert grade(solution("plain"), "test_01_essentials.py")[1]["Block"] == "not fully checked"


@pytest.mark.slow
def test_one_call_judges_what_a_notebook_has_defined_so_far_and_again_after_a_change(capsys):
    cells, state = {"minillm": minillm, "torch": torch}, torch.get_rng_state()

    for diagonal, verdict in [(0, "wrong"), (1, "right")]:
        exec(f"def causal_mask(T): return torch.full((T, T), -torch.inf).triu({diagonal})", cells)
        assert eval("minillm.check_mine()", cells) == (verdict == "right")
        assert list(verdicts_in(capsys.readouterr().out).values()) == [verdict] + ["not written yet"] * 15
    assert torch.get_rng_state().equal(state)


@pytest.mark.slow
def test_the_command_runs_in_any_folder(folder):
    Path("mine.py").write_text(solution("built_in"), encoding="utf-8")

    assert verdicts_in(finish(start("spec --mine mine.py"))) == dict.fromkeys(SHEET, "right")
