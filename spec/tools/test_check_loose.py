"""A model that is written with plain tensors, and no nn.Module."""

import pytest

from .scripts import assert_one_finding, findings, passed, script

pytestmark = pytest.mark.slow

# It has as many heads as rows, and as many features as a batch has tokens.
LOOSE = """
import torch, torch.nn.functional as F
shapes = [(11, 16), (8, 16), (16, 16), (16, 11), (11,)]
weights = table, places, query, head, bias = [(torch.randn(shape) / 9).requires_grad_() for shape in shapes]

def model(ids, training=True):
    B, T = ids.shape
    x = table[ids] + places[torch.arange(T)]
    q, k = (each.view(B, T, 2, 8).transpose(1, 2) for each in (x @ query, x))
    scores = (q @ k.mT / 8**0.5).masked_fill(torch.ones(T, T).triu(1) > 0, -torch.inf)
    mixed = (scores.softmax(-1) @ k).transpose(1, 2).reshape(B, T, 16)
    return (x + F.dropout(mixed, 0.1, training)) @ head + bias

optimizer = torch.optim.SGD(weights)
for rows in torch.randint(11, (9000, 2, 9)):
    loss = F.cross_entropy(model(rows[:, :-1]).mT, rows[:, 1:])
    for weight in weights: weight.grad = None
    loss.backward()
    optimizer.step()
"""
ODD_SHAPE = "(x + F.dropout(mixed,", "(x + F.dropout(mixed.view(4, 64).view(mixed.shape),"


def test_it_meets_the_laws_of_a_model_and_of_its_steps(cli):
    done = cli(script(text=LOOSE))

    assert passed(done) >= {"causal", "rows", "gradients", "residuals", "scale", "updates", "optimizer", "labels"}
    assert "learned positions" in done.json["description"]


def test_its_faults_are_found(cli):
    assert_one_finding(cli, "residuals", "warn", "mixed", "(x + F.dropout(", "(F.dropout(", text=LOOSE)
    assert set(findings(cli(script("triu(1)", "triu(2)", text=LOOSE)))) == {"causal"}
    assert "table" in findings(cli(script("SGD(weights)", "SGD(weights[1:])", text=LOOSE)))["optimizer"]["message"]


def test_a_leak_is_found_in_the_recorded_batch_if_no_other_shape_can_be_tried(cli):
    assert passed(cli(script(*ODD_SHAPE, text=LOOSE))) & {"causal", "rows"} == {"causal"}
    assert_one_finding(cli, "causal", "fail", "cross_entropy", *ODD_SHAPE, "triu(1)", "triu(2)", text=LOOSE)


def test_its_dropout_must_be_off_when_it_writes(cli):
    writing = """
ids = torch.tensor([[1]])
for _ in range(7):
    ids = torch.cat([ids, model(ids, training=False)[:, -1:].argmax(-1)], 1)
"""
    assert not findings(cli(script(text=LOOSE + writing)))
    assert_one_finding(cli, "mode", "warn", "@ head", ", training=False", "", text=LOOSE + writing)
