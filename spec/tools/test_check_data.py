"""A script's held-out data and its vocabulary."""

import pytest

from .scripts import MODEL, assert_one_finding, passed, script

pytestmark = pytest.mark.slow

TEXT = """
import json, random
text = "".join(random.choices("abcdefghijklmnopqrstuvwxyz0123456789", k=20_000))
letters = sorted(set(text))
to_id = {letter: id for id, letter in enumerate(letters, start=1)} | {"<pad>": 0}
to_letter = {id: letter for letter, id in to_id.items()}
counts = {letter: text.count(letter) for letter in letters}
data = torch.tensor([to_id[letter] for letter in text])
model = Model(len(to_id))
optimizer = torch.optim.SGD(model.parameters())

def loss_of(rows):
    return F.cross_entropy(model(rows[:, :-1]).mT, rows[:, 1:])

def learn(rows):
    model.train().zero_grad()
    loss_of(rows).backward()
    optimizer.step()
    model.eval()
"""
SLICES = """
train_data, val_data = data[:18_000], data[18_000:]

def get_batch(split):
    source = train_data if split == "train" else val_data
    return torch.stack([source[start : start + 33] for start in torch.randint(len(source) - 33, (4,))]), None

for step in range(9000):
    learn(rows := get_batch("train")[0])
    if step % 500 == 499:
        print("val loss", loss_of(get_batch("val")[0]))
torch.save(model.state_dict(), "last.pt")
"""
LOADERS = """
train_set = torch.utils.data.TensorDataset(data.unfold(0, 33, 33))
train_set, valid_set = torch.utils.data.random_split(train_set, [0.9, 0.1])
valid_loader = torch.utils.data.DataLoader(valid_set, 4)
for epoch in range(9000):
    for [rows] in torch.utils.data.DataLoader(train_set, 4, shuffle=True):
        learn(rows)
"""
IN_ORDER = """
windows = data.unfold(0, 33, 33)
count = len(windows) // 4
for epoch in range(9000):
    for n in range(count):
        rows = windows[4 * n : 4 * n + 4]
        optimizer.zero_grad()
        loss_of(rows).backward()
        optimizer.step()
"""
RESUMES = "valid_loader =", "if len(sys.argv) > 1: optimizer.load_state_dict(torch.load('last.pt'))\nvalid_loader ="
LINES = "train_lines = [text[n : n + 40] + %r for n in range(0, 4000, 40)]\nletters ="
MARKED = "to_letter =", "tokens = {id: letter + '</w>' * (id > 30) for letter, id in to_id.items()}\nto_letter ="
FROM_SETS = """for word in zip(text, text[1:]):
    for letter in set(word):
        if letter not in to_id: to_id[letter] = len(to_id)
"""
STACK = """def stack(items):
    rows = torch.zeros(4, 33, dtype=torch.long)
    rows[: len(items)] = torch.stack([row for [row] in items])
    return [rows]
"""
SAMPLED = "DataLoader(train_set, 4, sampler=torch.utils.data.SubsetRandomSampler(range({})))"
OWN = "import types\nval_set = types.SimpleNamespace(ids={c: n for n, c in enumerate(letters[%d:], 1)})\nmodel = "
UNKNOWN = (
    *("{letter: id for id, letter in enumerate(letters, start=1)}", "dict(zip(['<unk>', *letters], range(1, 99)))"),
    *("to_id[letter] for letter in text", "to_id.get(letter, 1) for letter in text", "(4,)", "(8,)"),
)

RIGHT = {
    "a few unknown letters": (SLICES, *UNKNOWN, "sorted(set(text))", "sorted(set(text))[2:]"),
    "slices": (SLICES,),
    "loaders": (LOADERS,),
    "samplers on one set": (
        *(LOADERS, "train_set, valid_set = torch.utils.data.random_split(train_set, [0.9, 0.1])", ""),
        *("DataLoader(valid_set, 4)", SAMPLED.format("500, 600")),
        *("DataLoader(train_set, 4, shuffle=True)", SAMPLED.format("500")),
    ),
    "a set's order that is saved": (SLICES, "sorted(", "list(", "torch.save(", "json.dumps(to_id); torch.save("),
    "training rows, named for their scoring": (LOADERS, "valid_loader =", "train_for_val = train_set; valid_loader ="),
    "positions looked up first": (
        *(SLICES, "self.gru, self.head =", "self.places = nn.Embedding(32, E); self.gru, self.head ="),
        *("self.table(ids)", "self.places(torch.arange(ids.size(1))) + self.table(ids)"),
    ),
    "a seeded split that is resumed": (LOADERS, *RESUMES, "model = ", "torch.manual_seed(1); model = "),
    "a short last batch": (
        *(LOADERS, "valid_loader =", f"{STACK}valid_loader =", "4, shuffle=True", "4, True, collate_fn=stack"),
        *("zeros(4,", "zeros(len(items),"),
    ),
    "lines with an accent": (LOADERS, "letters =", LINES % "é"),
    "tokens that end a word": (SLICES, *MARKED, "(4,)", "(8,)"),
    "an equal vocabulary": (SLICES, "model = ", OWN % 0),
}
WRONG = {
    "a slice that overlaps": (SLICES, "split", "warn", "val_data =", "data[:18_000]", "data[:]"),
    "slices swapped": (SLICES, "split", "warn", "val_data, ", "train_data, val_data =", "val_data, train_data ="),
    "names swapped": (SLICES, "split", "warn", "val_data =", '== "train"', '!= "train"'),
    "the split ignored": (SLICES, "split", "warn", "def get_batch", "else val_data", "else train_data"),
    "a score of the last batch": (SLICES, "split", "warn", "print(", 'get_batch("val")[0]', "rows"),
    "one batch for ever": (
        *(SLICES, "batches", "warn", "cross_entropy", 'rows := get_batch("train")[0]', "rows"),
        *("for step in", 'rows = get_batch("train")[0]\nfor step in'),
    ),
    "one score with dropout": (
        SLICES,
        "mode",
        "warn",
        "cross_entropy",
        "    model.eval()\n",
        "",
        "% 500 == 499",
        "== 2",
    ),
    "overlapping windows": (LOADERS, "split", "warn", "valid_loader =", "33, 33", "33, 1"),
    "the training set again": (LOADERS, "split", "warn", "valid_loader =", "(valid_set, 4)", "(train_set, 4)"),
    "an alias": (LOADERS, "split", "warn", "valid_set =", "valid_loader =", "valid_set = train_set; _ ="),
    "padding on a letter's id": (LOADERS, "vocabulary", "warn", "to_id =", '"<pad>": 0', '"<pad>": 1'),
    "a size without the padding": (
        *(LOADERS, "vocabulary", "warn", "to_id =", "len(to_id)", "len(letters)"),
        *(", start=1", "", '"<pad>": 0', '"<pad>": 36'),
    ),
    "an inverse that is one off": (
        *(LOADERS, "vocabulary", "warn", "to_letter ="),
        *("{id: letter for letter, id in to_id.items()}", "dict(enumerate(letters))"),
    ),
    "a set's order": (SLICES, "vocabulary", "warn", "to_id =", "sorted(", "list("),
    "a vocabulary of its own": (SLICES, "vocabulary", "warn", "val_set =", "model = ", OWN % 2),
    "half of the letters unknown": (
        *(SLICES, "vocabulary", "warn", "to_id =", *UNKNOWN, "sorted(set(text))", "sorted(set(text))[18:]"),
    ),
    "capitals that the text has lost": (
        *(SLICES, "vocabulary", "warn", "to_id =", *UNKNOWN, "sorted(set(text))", "[*sorted(set(text))[4:], *'WXYZ']"),
    ),
    "a letter that is filtered out": (
        *(SLICES, "vocabulary", "warn", "to_id =", "set(text)", "set(text) - set(r'\\n')"),
        *("for letter in text]", "for letter in text if letter in to_id]"),
    ),
    "a split that changes on resuming": (LOADERS, "split", "warn", "random_split", *RESUMES),
    "lines of rich text": (LOADERS, "vocabulary", "warn", "train_lines =", "letters =", LINES % "\\"),
    "lines in another encoding": (
        *(LOADERS, "vocabulary", "warn", "train_lines =", "letters =", LINES % "é".encode().decode("latin-1")),
    ),
    "tokens that end a word, and never occur": (
        *(SLICES, "vocabulary", "warn", "tokens =", *MARKED, "(4,)", "(8,)"),
        *("for letter in text]", "for letter in text if to_id[letter] <= 30]", "k=20_000", "k=25_000"),
    ),
    "the order of small sets": (
        *(SLICES, "vocabulary", "warn", "to_id =", "{letter: id for id, letter in enumerate(letters, start=1)} | ", ""),
        *("to_letter =", f"{FROM_SETS}to_letter ="),
    ),
    "an empty word": (
        *(SLICES, "vocabulary", "warn", "split(' ')", "sorted(set(text))", "sorted({*text, *'a  b'.split(' ')})"),
    ),
    "rows that are made up": (
        *(LOADERS, "batches", "warn", "def stack", "valid_loader =", f"{STACK}valid_loader ="),
        *("4, shuffle=True", "4, True, collate_fn=stack"),
    ),
    "tokens that are shuffled": (
        *(SLICES, "batches", "warn", "train_data, val_data ="),
        *("data[:18_000],", "data[:18_000][torch.randperm(18_000)],"),
    ),
    "a frozen letter": (SLICES, "vocabulary", "warn", "self.table(", "ding(V, E)", "ding(V, E, 5)", "(4,)", "(40,)"),
}


@pytest.mark.parametrize("case", RIGHT)
def test_right_data_raises_no_alarm(case, cli):
    loop, *edits = RIGHT[case]

    assert passed(cli(script(*edits, text=MODEL + TEXT + loop))) >= {"split", "vocabulary"}


@pytest.mark.parametrize("case", WRONG)
def test_a_fault_in_the_data_gets_one_finding_with_its_line(case, cli):
    loop, *finding = WRONG[case]

    assert_one_finding(cli, *finding, text=MODEL + TEXT + loop)


def test_the_end_token_between_packed_texts_is_taught(cli):
    ends = "optimizer = ", "model.eos_id = 5; optimizer = "
    masked = "rows[:, 1:])", "rows[:, 1:].masked_fill(rows[:, 1:] == 5, -100))"

    assert "padded loss" in passed(cli(script(*ends, text=MODEL + TEXT + SLICES)))
    assert_one_finding(cli, "padded loss", "warn", "cross_entropy", *ends, *masked, text=MODEL + TEXT + SLICES)


def test_an_epoch_reaches_all_of_the_data_that_its_range_is_measured_on(cli):
    text, unscaled = MODEL + TEXT + IN_ORDER, ("range(count)", "range(0, count, 4)", "4 * n : 4 * n", "n : n")

    assert "batches" in passed(cli(script(text=text)))
    assert "batches" in passed(cli(script("range(count)", "range(20)", text=text)))  # a number of steps
    assert_one_finding(cli, "batches", "warn", "rows = windows[", *unscaled, text=text)
