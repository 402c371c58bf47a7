"""What `check` promises besides its verdicts: the model comes back untouched, and bad input is refused."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

import minillm
from minillm import InputError
from minillm.checker.law import LAWS
from minillm.probe.loading import load_target

from .zoo import E, Positionless, Tiny, V, future, leaky, odd, text


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_gradients_are_checked_even_if_the_caller_has_turned_them_off(mode, device):
    model = odd.FixedLength().to(device)

    with mode():
        assert minillm.check(model)["gradients"].verdict == "pass"


def test_an_annotation_may_name_what_was_never_imported():
    class Annotated(Tiny):
        def forward(self, ids: Ids) -> Logits:  # noqa: F821
            return self.logits(ids)

    assert minillm.check(Annotated()).ok
    assert f"[1,3,{V}]" in str(minillm.trace(Annotated(), torch.tensor([[1, 2, 3]])))


def test_a_report_is_repeatable_and_is_plain_data(device, capsys):
    model = leaky.MaskOffByOne().to(device)

    report = minillm.check(model)

    assert report == minillm.check(model)
    assert not report and repr(report) == str(report)
    assert json.loads(json.dumps(report.as_dict()))["results"][0]["counterexample"] == "[1, 1] against [1, 2]"
    assert "changing token 1 moved the prediction at position 0 by" in str(report)
    assert "return scores.softmax(-1)" in str(report)
    assert capsys.readouterr().out == ""


def test_an_error_of_minillms_own_costs_one_law_and_is_shown(monkeypatch):
    monkeypatch.setitem(LAWS, "past", replace(LAWS["past"], test=lambda model: {}["missing"]))

    report = minillm.check(Tiny())

    assert (report["past"].verdict, report["causal"].verdict) == ("not checked", "pass")
    assert "NOT CHECKED past: minillm itself raised KeyError" in str(report)


def test_a_law_that_could_not_have_failed_does_not_pass(device):
    class Window(Positionless):
        """Predicts one token from exactly eight, so there is no earlier position for anything to leak into."""

        def build(self):
            self.head = nn.Linear(8 * E, V)

        def mix(self, x):
            return x.flatten(1)

    report = minillm.check(Window().to(device))

    assert {report[law].verdict for law in ("causal", "prefix", "ties", "loss", "cache")} == {"not checked"}
    assert not report.ok and "fail" not in {result.verdict for result in report.results}


@pytest.mark.parametrize("error", [SystemExit, RuntimeError, InputError])
def test_a_law_that_the_models_crash_prevents_leaves_ok_false(error, device):
    class CrashingLoss(odd.FixedLength):
        def forward(self, ids, targets=None):
            if targets is not None:
                raise error("no")
            return self.logits(ids)

    report = minillm.check(CrashingLoss().to(device))

    assert (report["causal"].verdict, report["loss"].verdict, report["loss"].crashed) == ("pass", "not checked", True)
    assert not report.ok and 'raise error("no")' in str(report)


@pytest.mark.parametrize("helper", ["cases.prefixes", "diagnosis.calls.outputs_of", "subject.outputs_of"])
def test_our_own_mistake_is_raised_and_not_blamed_on_the_model(helper, monkeypatch):
    monkeypatch.setattr(f"minillm.checker.{helper}", lambda *_: mistyped)  # noqa: F821

    with pytest.raises(NameError, match="mistyped"):
        minillm.check(odd.FixedLength())


@pytest.mark.parametrize("size, message", [(torch.nan, "is nan"), (30, "where ln V is")])
def test_a_bad_first_loss_is_blamed_on_a_tie_only_if_there_is_one(size, message):
    model = odd.FixedLength()
    model.head.weight.data *= size

    with minillm.examine(model) as run, pytest.raises(Exception, match=message) as finding:
        LAWS["first loss"].test(run)
    assert "tied" not in finding.value.details.get("cause", "")


@pytest.mark.skipif(not hasattr(torch, "ao"), reason="this torch cannot quantize")
@pytest.mark.filterwarnings("ignore")  # torch's own, on the future of quantization
def test_a_quantized_model_is_neither_passed_nor_failed():
    report = minillm.check(torch.ao.quantization.quantize_dynamic(odd.FixedLength(), {nn.Linear}))

    assert report["causal"].verdict == "not checked" and "quantization" in report["causal"].message
    assert "fail" not in {result.verdict for result in report.results}


def test_a_small_leak_in_bfloat16_does_not_pass_for_want_of_float64():
    class NoFloat64(leaky.SmallLeakInBfloat16):
        def forward(self, ids):
            assert self.head.weight.dtype != torch.float64
            return self.logits(ids)

    causal = minillm.check(NoFloat64())["causal"]

    assert causal.verdict == "not checked" and "a leak or rounding" in causal.message


def test_an_axis_that_is_as_long_as_the_input_by_chance_is_not_taken_for_time():
    class FourSteps(odd.Adder):
        def forward(self, ids):
            return super().forward(ids)[..., :16]

    with pytest.raises(InputError, match="cannot get logits"):
        minillm.check(FourSteps())


def test_a_model_whose_forward_names_a_device_is_checked_there(device):
    class Script(odd.FixedLength):
        def weigh(self, scores):
            return scores.masked_fill(future(scores.size(-1), device), -torch.inf).softmax(-1)

    model = Script()

    assert minillm.check(model).ok
    assert all(weight.is_cpu for weight in model.parameters())


class NeedsAMask(Tiny):
    def forward(self, ids, mask):
        self.mask = mask
        return self.logits(ids)

    def weigh(self, scores):
        return scores.masked_fill(self.mask, -torch.inf).softmax(-1)


def test_a_mask_is_never_guessed_but_an_adapter_can_pass_it(device):
    model = NeedsAMask().to(device)

    with pytest.raises(InputError, match=r"(?s)missing 1 required .* 'mask'.*minillm.Adapter\(model, logits\)"):
        minillm.check(model)
    assert minillm.check(minillm.Adapter(model, lambda ids: model(ids, future(ids.size(1), device)), context=6)).ok


@pytest.mark.parametrize(
    "build, message",
    [
        (lambda: Tiny, "the class Tiny: build it first"),
        (lambda: "gpt2", "not str"),
        (lambda: nn.LazyLinear(3), "no values yet"),
        (lambda: nn.Linear(3, 3), "cannot get logits"),
        (lambda: minillm.Adapter(Tiny(), cached=3), "cached must be a function"),
        (lambda: minillm.Adapter(Tiny(), context=4, cached=lambda ids: ids), r"must return \(logits, cache\)"),
        (lambda: minillm.Adapter(Tiny(), context=4, batches=[text()]), "inputs and labels of one shape"),
    ],
)
def test_what_cannot_be_checked_is_refused(build, message):
    with pytest.raises(InputError, match=message):
        minillm.check(build())


SCRIPT = """
import argparse, torch, minillm
from sizes import WIDTH
argparse.ArgumentParser().parse_args()
print("loading")

class Model(torch.nn.Module):
    def __init__(self, both_ways=False):
        super().__init__()
        self.embedding = torch.nn.Embedding(9, WIDTH)
        self.gru = torch.nn.GRU(WIDTH, WIDTH, batch_first=True, bidirectional=both_ways)
        self.head = torch.nn.Linear(WIDTH * (1 + both_ways), 9)
    def forward(self, ids):
        return self.head(self.gru(self.embedding(ids))[0])

instance = Model()
def factory(): return Model()
def needs(width): return Model()
def adapter(): return minillm.Adapter(instance, context=8, batches=[(torch.arange(8), torch.arange(1, 9))])
def last(): return minillm.Adapter(instance, lambda ids: instance.head(instance.embedding(ids).mean(1)), context=8)
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "sizes.py").write_text("WIDTH = 4", encoding="utf-8")
    (tmp_path / "my model.py").write_text(SCRIPT, encoding="utf-8")
    return tmp_path / "my model.py"


@pytest.mark.parametrize("name", ["Model", "instance", "factory", "Model(both_ways=False)"])
def test_a_target_is_an_instance_a_class_a_factory_or_a_call(script, name, capsys):
    assert load_target(f"{script}:{name}").embedding.embedding_dim == 4
    assert capsys.readouterr() == ("", "loading\n")


@pytest.mark.parametrize("on_the_path", ["", "pkg"])
def test_a_file_named_like_its_package_finds_its_siblings_either_way(on_the_path, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(tmp_path / on_the_path), *sys.path])
    (tmp_path / "pkg").mkdir()
    files = {"__init__": "", "left": "A = 1", "right": "B = 2", "pkg": "from .left import A; from right import B"}
    for name, code in files.items():
        (tmp_path / f"pkg/{name}.py").write_text(code, encoding="utf-8")

    try:
        assert load_target(f"{tmp_path}/pkg/pkg.py:A + B") == 3
    finally:
        for name in ("pkg", "pkg.left", "right"):
            sys.modules.pop(name, None)


@pytest.mark.parametrize(
    "ending, message",
    [
        ("", "expected FILE.py:NAME"),
        (".py:Model", "no such file"),
        (":GPT", "nothing is named GPT; it defines Model, instance"),
        (":needs", "write the call"),
        (":Model(", "SyntaxError"),
        (":Model(1 / 0)", "ZeroDivisionError"),
    ],
)
def test_a_bad_target_is_refused_in_one_line(script, ending, message):
    with pytest.raises(InputError, match=message) as refusal:
        load_target(f"{script}{ending}")
    assert "\n" not in str(refusal.value)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, status, output",
    [
        ("adapter", 0, "ok   Each label is the next input"),
        ("Model(both_ways=True)", 1, "my model.py:14"),
        ("last", 1, "NOT CHECKED causal"),
        ("GPT", 4, "nothing is named GPT"),
    ],
)
def test_pytest_runs_the_laws_and_nothing_else_on_a_readers_model(script, name, status, output):
    command = [sys.executable, "-m", "pytest", "spec", "-v", f"--model={script}:{name}"]

    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, encoding="utf-8")

    assert done.returncode == status and output in done.stdout + done.stderr, done.stdout
    assert "Shapes go" not in done.stdout and "Tooling" not in done.stdout


@pytest.mark.slow
def test_a_readers_model_beside_another_chapter_is_refused_and_not_passed(script):
    command = [sys.executable, "-m", "pytest", "spec/test_01_essentials.py", f"--model={script}:Model"]

    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, encoding="utf-8")

    assert done.returncode == 4 and "runs only the laws" in done.stderr


@pytest.mark.slow
def test_check_writes_no_files(script):
    code = f"import minillm, minillm.probe.loading as l; assert minillm.check(l.load_target({f'{script}:adapter'!r}))"
    (folder := script.parent / "empty").mkdir()

    subprocess.run([sys.executable, "-c", code], cwd=folder, check=True)

    assert not list(folder.iterdir())
