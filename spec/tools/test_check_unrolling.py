"""A decoder that a script runs a token at a time."""

import pytest

from .scripts import assert_one_finding, passed, script

pytestmark = pytest.mark.slow

DECODER = """
import random, torch, torch.nn.functional as F
from torch import nn

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.encoder, self.cell = nn.Embedding(13, 8), nn.GRU(8, 8), nn.GRUCell(16, 8)
        self.mix, self.score, self.head = nn.Linear(16, 6), nn.Linear(6, 1, bias=False), nn.Linear(8, 13)

    def forward(self, source, target, ratio=0.3):
        memory, [state] = self.encoder(self.table(source))
        token, logits = target[0], torch.zeros(*target.shape, 13)
        for t in range(1, len(target)):
            scores = self.score(self.mix(torch.cat([memory, state.expand_as(memory)], -1)).tanh())
            context = (scores.softmax(0) * memory).sum(0)
            new = self.cell(torch.cat([self.table(token), context], -1), state)
            logits[t], state = self.head(new), new
            is_taught = random.random() < ratio
            token = target[t] if is_taught else logits[t].argmax(-1)
        return logits

model = Model()
optimizer = torch.optim.SGD(model.parameters())
while True:
    source, target = torch.randint(13, (5, 4)), torch.randint(13, (9, 4))
    optimizer.zero_grad()
    F.cross_entropy(model(source, target)[1:].flatten(0, 1), target[1:].flatten()).backward()
    optimizer.step()
"""
WRONG = {
    "a state that is dropped": ("unrolling", "fail", "self.cell(", "self.head(new), new", "self.head(new), state"),
    "a misspelt input": ("unrolling", "fail", "self.table(token)", "token = target[t]", "tokne = target[t]"),
    "a bidirectional layer that is stepped": (
        *("unrolling", "warn", "self.encoder(", "nn.GRU(8, 8)", "nn.GRU(8, 4, bidirectional=True)"),
        "memory, [state] = self.encoder(self.table(source))",
        "both, memory = None, []"
        "\n        for x in self.table(source): y, both = self.encoder(x[None], both); memory += y"
        "\n        memory, state = torch.stack(memory), torch.cat(list(both), -1)",
    ),
    "a score that is linear": ("unrolling", "warn", "softmax", ".tanh()", ""),
    "the start row in the loss": (
        "loss",
        "warn",
        "cross_entropy",
        "[1:].flatten(0, 1), target[1:]",
        ".flatten(0, 1), target",
    ),
}


def test_a_decoder_that_tosses_a_coin_for_teacher_forcing_shows_its_labels(cli):
    assert passed(cli(script(text=DECODER))) >= {"causal", "labels", "unrolling"}


@pytest.mark.parametrize("case", WRONG)
def test_a_fault_in_the_loop_gets_its_finding_with_its_line(case, cli):
    assert_one_finding(cli, *WRONG[case], text=DECODER)


UNNAMED = "is_taught = random.random() < ratio", "pass", "if is_taught", "if random.random() < ratio"


@pytest.mark.parametrize("toss", [(), UNNAMED], ids=["named", "unnamed"])
@pytest.mark.parametrize("scope", ["torch.no_grad()", "torch.enable_grad()"])
def test_no_coin_is_tossed_in_evaluation(toss, scope, cli):
    scoring = f"""    optimizer.step()
    with {scope}:
        other = torch.randint(13, (9, 4))
        print("val loss", F.cross_entropy(model(other, other, 0)[1:].flatten(0, 1), other[1:].flatten()))
"""
    edits = *toss, "    optimizer.step()\n", scoring

    assert "labels" in passed(cli(script(*edits, text=DECODER)))
    assert_one_finding(cli, "scores", "warn", "random.random()", *edits, "other, 0)", "other)", text=DECODER)


def test_a_decoder_of_a_fixed_length_is_not_judged_by_the_state_that_it_also_returns(cli):
    edits = "range(1, len(target))", "range(1, 9)", "*target.shape, 13", "9, target.size(1), 13"
    edits += "return logits", "return logits, state[None]", "model(source, target)[1:]", "model(source, target)[0][1:]"

    assert "causal" in passed(cli(script(*edits, text=DECODER)))
