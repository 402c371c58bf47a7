"""The means that a script reports, and the weights that it sets aside."""

import pytest

from .scripts import MODEL, assert_one_finding, findings, passed, script

pytestmark = pytest.mark.slow

LOOP = """
import copy
def loss_of(model, rows):
    return F.cross_entropy(model(rows[:, :-1]).mT, rows[:, 1:])

def score(model):
    model.eval()
    total = 0.0
    for rows in val_loader:
        total += loss_of(model, rows).item()
    return total / len(val_loader)

def opened(file):
    new = Model(11)
    new.load_state_dict(torch.load(file))
    return new

model, lowest = Model(11), 99
train_loader, val_loader = (torch.utils.data.DataLoader(torch.randint(11, (n, 8)), 16) for n in (4000, 400))
optimizer = torch.optim.SGD(model.parameters())
epoch_loss = running = 0
for epoch in range(9000):
    epoch_loss = running = 0.0
    for step, rows in enumerate(train_loader):
        model.train().zero_grad()
        loss = loss_of(model, rows)
        loss.backward()
        optimizer.step()
        epoch_loss += loss.item()
        running += loss.item()
        if step % 50 == 49:
            print(running / 50)
            running = 0
    print(epoch_loss / len(train_loader))
    if (latest := score(model)) < lowest:
        lowest, _ = latest, torch.save(model.state_dict(), "best.pt")
        best = copy.deepcopy(model.state_dict())
torch.save(model.state_dict(), "last.pt")
model.load_state_dict(best)
early = opened("best.pt")
late = opened("last.pt")
print(early, late)
"""
BY_ROWS = "total += loss_of(model, rows).item()", "total += loss_of(model, rows).item() * len(rows)"
LISTED = (
    *("for epoch in", "losses = []\nfor epoch in", "optimizer.step()", "optimizer.step(); losses.append(loss.item())"),
    *("epoch_loss / len(train_loader)", "torch.mean(torch.tensor(losses))"),
)
COPY = "copy.deepcopy(model.state_dict())"

RIGHT = {
    "as it is": (),
    "a best score that starts at 0": (
        *("for epoch in", "best_score = 0\nfor epoch in", "    if (latest :="),
        "    if epoch > best_score: best_score = epoch\n    if epoch < best_score: break\n    if (latest :=",
    ),
    "weighted by rows": (*BY_ROWS, "len(val_loader)", "len(val_loader.dataset)"),
    "the mean so far": ("running / 50", "epoch_loss / (step + 1)"),
    "counted by a list": (
        *("total = 0.0", "total, seen = 0.0, []", "in val_loader:", "in val_loader:\n        seen.append(1)"),
        *("len(val_loader)", "len(seen)"),
    ),
    "a list of each epoch's losses": (*LISTED, "= running = 0.0", "= running = 0.0; losses.clear()"),
    "scaled again": ("total / len(val_loader)", "total / len(val_loader.dataset) * 16"),
    "a few batches": (
        *("for rows in val_loader:", "for n, rows in enumerate(val_loader):\n        if n == 9: break"),
        *("len(val_loader)", "9"),
    ),
    "a mean of all epochs so far": (
        *("epoch_loss = running = 0.0", "running = 0", "len(train_loader))", "(len(train_loader) * (epoch + 1)))"),
    ),
    "no copy, but saved at once": (COPY, "model.state_dict(); torch.save(best, 'a.pt')", "dict(best)", "dict"),
    "one model, used before the next load": ("new = Model(11)", "new = model", "print(early, late)", "print(late)"),
}
WRONG = {
    "a total that is reset for each batch": ("averages", "total = loss_of", "total += loss_of", "total = loss_of"),
    "a best loss that starts at 0": (
        *("snapshots", "best_loss = 0", "for epoch in", "best_loss = 0\nfor epoch in"),
        *("    if (latest :=", "    if epoch_loss < best_loss: best_loss = epoch_loss\n    if (latest :="),
    ),
    "divided by the rows": ("averages", "return total", "len(val_loader)", "len(val_loader.dataset)"),
    "weighted, and divided by the batches": ("averages", "return total", *BY_ROWS),
    "divided by another loader": ("averages", "return total", "len(val_loader)", "len(train_loader)"),
    "divided by the rows so far": ("averages", "step * 16", "running / 50", "epoch_loss / (step * 16 + 16)"),
    "divided by another period": ("averages", "running / 500", "running / 50", "running / 500"),
    "not reset in its branch": ("averages", "running / 50", "            running = 0\n", ""),
    "not reset in each epoch": ("averages", "epoch_loss /", "epoch_loss = running = 0.0", "running = 0"),
    "scaled for accumulation": ("averages", "epoch_loss /", "epoch_loss += loss.item()", "epoch_loss += loss / 4"),
    "a list that is never emptied": ("averages", "torch.mean", *LISTED),
    "a state without a copy": ("snapshots", "best =", COPY, "model.state_dict()"),
    "a shallow copy": ("snapshots", "best =", COPY, "model.state_dict().copy()"),
    "the model itself": ("snapshots", "best =", COPY, "model", "dict(best)", "dict(best.state_dict())"),
    "two names for one model": ("snapshots", "late =", "new = Model(11)", "new = model"),
}


@pytest.mark.parametrize("case", RIGHT)
def test_right_records_raise_no_alarm(case, cli):
    assert passed(cli(script(*RIGHT[case], text=MODEL + LOOP))) >= {"averages", "snapshots", "ending"}


@pytest.mark.parametrize("case", WRONG)
def test_a_wrong_record_gets_one_warning_with_its_line(case, cli):
    law, line, *edits = WRONG[case]

    assert_one_finding(cli, law, "warn", line, *edits, text=MODEL + LOOP)


def test_a_batch_that_is_trained_on_in_chunks_counts_once_for_each(cli):
    chunked = """
model, loader = Model(11), torch.utils.data.DataLoader(torch.randint(11, (400, 32)), 4)
optimizer = torch.optim.SGD(model.parameters())
for epoch in range(9000):
    total = 0
    for rows in loader:
        for chunk in rows.split(8, dim=1):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(chunk[:, :-1]).mT, chunk[:, 1:])
            loss.backward()
            optimizer.step()
            total += loss.item()
    print(total / (4 * len(loader)))
"""
    assert not findings(cli(script(text=MODEL + chunked)))
    assert_one_finding(cli, "averages", "warn", "print", "4 * len", "len", text=MODEL + chunked)


def test_a_setting_must_be_read(cli):
    setting = "def main():", "batch_size = 4\ndef main():"

    assert "settings" in passed(cli(script(*setting, "(text, 4)", "(text, batch_size)")))
    assert_one_finding(cli, "settings", "warn", "batch_size = 4", *setting, "(text, 4)", "(text, batch_size=4)")
    assert not findings(cli(script("def main():", "batch_size, length = torch.ones(4, 8).shape\ndef main():")))


def test_the_training_loss_is_not_printed_as_the_held_out_one(cli):
    printed = "    if (latest :=", '    print(f"train loss {loss:.2f}, val loss {score(model):.2f}")\n    if (latest :='

    assert not findings(cli(script(*printed, text=MODEL + LOOP)))
    assert_one_finding(cli, "split", "warn", "val loss", *printed, "{score(model):", "{loss:", text=MODEL + LOOP)


PLOT = """
def draw(axes, weights, words):
    axes.matshow(weights)
    axes.set_xticks(range(len(words)))
    axes.set_xticklabels(words)
def main"""


def test_a_blank_label_comes_first_only_if_the_ticks_start_outside_the_picture(cli):
    plot, blank = ("def main", PLOT), ("labels(words)", "labels([''] + words)")

    assert "plots" in passed(cli(script(*plot)))
    assert "plots" in passed(cli(script(*plot, *blank, "    axes.set_xticks(range(len(words)))\n", "")))
    assert_one_finding(cli, "plots", "warn", "set_xticklabels", *plot, *blank, "len(words)", "len(words) + 1")
