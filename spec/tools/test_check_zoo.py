"""The checker finds each fault in the zoo, names its line, and leaves the correct models alone."""

import inspect

import pytest
import torch

import minillm
from minillm.probe.crash import Crash

from ..support.strategies import has_float64
from .zoo import BROKEN, CORRECT, built_wrong, faulty, leaky, odd, writers

QUICK = {
    *(odd.LastUnlessGivenTargets, odd.FixedLength, odd.Adder),
    *(leaky.NoMaskBehindZeros, leaky.FilledWithMinusTenThousand, leaky.AMillionthOfTheMean, leaky.OnlyTheDiagonal),
    *(faulty.DropoutAlwaysOn, faulty.TiedThroughData, faulty.SoftmaxBeforeCrossEntropy),
    *(built_wrong.NoResidualRoundAttention, writers.TopKFilledWithZero),
}
NEED_FLOAT64 = {
    *(leaky.AMillionthOfTheMean, leaky.SmallLeakInBfloat16, odd.experts_in_bfloat16, odd.ExpertsThatCastToBfloat16)
}
# Their evidence is a batch, a line, or the call in the message.
WITHOUT_A_SNIPPET = {"labels", "reference", "zero gradients", "positions", "padding", "generation", "sampling"}
WITHOUT_A_SNIPPET |= {"residuals", "activations", "norms", "attention", "heads"}


def case(build, *rest):
    return pytest.param(build, *rest, id=build.__name__, marks=[] if build in QUICK else [pytest.mark.slow])


def built(build, device):
    if build in NEED_FLOAT64 and not has_float64(device):
        pytest.skip("only float64 tells this model's rounding from a leak")
    if build is writers.CacheStaysAtThePrompt and torch.device(device).type != "cpu":
        pytest.skip("so small a difference is looked for only on the CPU")
    torch.manual_seed(0)
    model = build()
    getattr(model, "model", model).to(device)
    return model


@pytest.mark.parametrize("build", [case(build) for build in CORRECT])
def test_a_correct_model_raises_no_alarm(build, device):
    report = minillm.check(built(build, device))

    assert report.ok, report
    assert not [result for result in report.results if result.verdict == "warn" or "raised" in result.message], report


@pytest.mark.parametrize("build, law, verdict", [case(*entry) for entry in BROKEN])
def test_a_fault_gets_one_failure_with_its_line_and_a_snippet_that_repeats_it(build, law, verdict, device):
    model = built(build, device)
    lines, first = inspect.getsourcelines(build)
    marked = [f"{inspect.getfile(build)}:{number}" for number, line in enumerate(lines, first) if "# here" in line]

    report = minillm.check(model)

    assert report[law].verdict == verdict, report
    assert {result.law for result in report.results if result.verdict == "fail"} <= {law}, report
    assert report.ok == (verdict == "warn" and law != "causal")
    assert not marked or report[law].location in marked, report
    assert max(map(len, str(report).splitlines())) <= 80, report
    if verdict == "fail" and law not in WITHOUT_A_SNIPPET:
        with pytest.raises(Crash if "raised" in report[law].message else AssertionError):
            exec(report[law].snippet, {"minillm": minillm, "model": model})
