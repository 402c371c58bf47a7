"""A small training script, and how the tests edit it and read its report."""

import json
from pathlib import Path

MODEL = """
import sys, torch, torch.nn.functional as F
from torch import nn

class Model(nn.Module):
    def __init__(self, V, E=8):
        super().__init__()
        self.table, self.dropout = nn.Embedding(V, E), nn.Dropout(0.1)
        self.gru, self.head = nn.GRU(E, E, batch_first=True), nn.Linear(E, V)

    def forward(self, ids):
        return self.head(self.gru(self.dropout(self.table(ids)))[0])
"""
LOOP = """
def main():
    model, text = Model(11), torch.randint(1, 11, (400, 8))
    optimizer = torch.optim.Adam(model.parameters())
    for epoch in range(10**6):
        model.train()
        for step, rows in enumerate(torch.utils.data.DataLoader(text, 4)):
            ids, labels = rows[:, :-1], rows[:, 1:]
            logits = model(ids)
            loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten())
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        model.eval()
        with torch.no_grad():
            scores = [model(rows) for rows in text[:8].split(4)]

if __name__ == "__main__":
    main()
"""


def script(*edits, text=MODEL + LOOP):
    for right, wrong in zip(edits[::2], edits[1::2], strict=True):
        assert text.count(right) == 1, right
        text = text.replace(right, wrong)
    Path("train.py").write_text(text, encoding="utf-8")
    return "check train.py --json"


def findings(done):
    assert done.status in (0, 1), done.err
    assert "minillm itself" not in done.out
    return {each["law"]: each for each in json.loads(done.out)["results"] if each["verdict"] in ("fail", "warn")}


def passed(done):
    assert (done.status, findings(done)) == (0, {})
    return {each["law"] for each in done.json["results"] if each["verdict"] == "pass"}


def assert_one_finding(cli, law, verdict, line, *edits, text=MODEL + LOOP):
    """After the edits there is this finding and no other, and `line` is a part of the line that it names."""
    found = findings(cli(script(*edits, text=text)))

    assert {name: (each["verdict"], each["others"]) for name, each in found.items()} == {law: (verdict, [])}
    assert line in found[law]["line"]
