"""How a script scores its model between steps."""

import pytest

from .scripts import MODEL, assert_one_finding, passed, script

pytestmark = pytest.mark.slow

LOOP = """
def edit_distance(a, b):
    return sum(x != y for x, y in zip(a, b))

def error_rate(first, second):
    return edit_distance(first, second) / len(second)

def padded():
    return torch.randint(1, 11, (4, 12)) * (torch.arange(12) < torch.tensor([[5], [7], [9], [12]]))

model = Model(11)
optimizer = torch.optim.SGD(model.parameters())
for step in range(9000):
    model.train().zero_grad()
    rows = padded()
    F.cross_entropy(model(rows[:, :-1]).mT, rows[:, 1:], ignore_index=0).backward()
    optimizer.step()
    with torch.no_grad():
        other = padded()
        logits, reference = model.eval()(other[:, :-1]), other[:, 1:]
        loss = F.cross_entropy(logits.mT, reference, ignore_index=0)
        predicted = logits.argmax(-1)
        print((predicted == reference)[reference != 0].float().mean(), (predicted == reference).sum())
        print(loss, error_rate(predicted[0], reference[0]))
"""
LOSS = "reference, ignore_index=0)"
WRONG = {
    "labels that are not shifted": ("labels", "warn", "loss =", "other[:, 1:]", "other[:, :-1]"),
    "padding that counts": ("padded loss", "warn", "loss =", LOSS, "reference)"),
    "an accuracy that counts padding": ("scores", "warn", "== reference", "[reference != 0].float()", ".float()"),
    "errors that count padding": ("scores", "warn", "!= reference", "== reference).sum", "!= reference).sum"),
    "a rate per predicted token": ("scores", "warn", "/ len(", "len(second)", "len(first)"),
}


@pytest.mark.parametrize("edits", [(), (LOSS, "reference, reduction='none')[reference != 0].mean()")])
def test_an_evaluation_that_is_right_passes(edits, cli):
    assert passed(cli(script(*edits, text=MODEL + LOOP))) >= {"labels", "padded loss", "scores"}


@pytest.mark.parametrize("case", WRONG)
def test_a_fault_in_evaluation_gets_one_finding_with_its_line(case, cli):
    assert_one_finding(cli, *WRONG[case], text=MODEL + LOOP)
