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
