"""Less usual ways of training that are right, and must not be taken for the faults that they resemble."""

import pytest

from .scripts import MODEL, assert_one_finding, findings, passed, script

pytestmark = pytest.mark.slow

LOOP = """
def loss_of(rows):
    return F.cross_entropy(model(rows[:, :-1]).mT, rows[:, 1:])

model, train_data = Model(11), torch.randint(1, 11, (900, 4, 8))
optimizer = torch.optim.Adam(model.parameters())
for rows in train_data:
    optimizer.zero_grad(); loss_of(rows).backward(); optimizer.step()
"""
STEP, ADAM = "optimizer.zero_grad(); loss_of(rows).backward(); optimizer.step()", "Adam(model.parameters())"
CLOSURE = """def closure():
        optimizer.zero_grad(); (loss := loss_of(rows)).backward()
        return loss
    optimizer.step(closure)"""
SHARPNESS_AWARE = """optimizer.zero_grad(); loss_of(rows).backward()
    moves = {weight: 0.05 * weight.grad for weight in model.parameters()}
    for weight, move in moves.items(): weight.data += move
    optimizer.zero_grad(); loss_of(rows).backward()
    for weight, move in moves.items(): weight.data -= move
    optimizer.step()"""
BY_HAND = """for weight, gradient in zip(model.parameters(), torch.autograd.grad(loss_of(rows), model.parameters())):
        weight.grad = gradient
    optimizer.step()"""
FOR_EACH_ROW = """def one(weights, row):
        return F.cross_entropy(weights["head.weight"] @ F.embedding(row[0], weights["table.weight"]), row[1])
    gradients = torch.func.vmap(torch.func.grad(one), (None, 0))(dict(model.named_parameters()), rows)
    for name, weight in model.named_parameters(): weight.grad = gradients[name].mean(0)
    optimizer.step()"""
TWO_STAGES = """cut = (states := model.gru(model.table(rows[:, :-1]))[0]).detach().requires_grad_()
    optimizer.zero_grad(); F.cross_entropy(model.head(cut).mT, rows[:, 1:]).backward()
    states.backward(cut.grad); optimizer.step()"""
HOOKS = """own = {weight: torch.optim.Adam([weight]) for weight in model.parameters()}
for weight in own: weight.register_post_accumulate_grad_hook(lambda w: own[w].step() or own[w].zero_grad())"""
MASTERS = """model.zero_grad(); loss_of(rows).backward()
    for master, weight in zip(masters, model.parameters()): master.grad = weight.grad.double()
    optimizer.step()
    for master, weight in zip(masters, model.parameters()): weight.data.copy_(master)"""
SAMPLED = "ids, chance=0.0):\n        ids = ids.where(torch.rand(ids.shape) >= chance, ids[:, :1])"
RATES = "self.rates = nn.Parameter(torch.arange(1.0, 5).log().repeat(E, 1)); self.gru, self.head ="

RIGHT = {
    "a closure": (STEP, CLOSURE, ADAM, "LBFGS(model.parameters(), max_iter=4)"),
    "two gradients for a step": (STEP, SHARPNESS_AWARE),
    "gradients that are assigned": (STEP, BY_HAND),
    "a gradient for each row": (STEP, FOR_EACH_ROW),
    "a backward pass in two stages": (STEP, TWO_STAGES),
    "steps inside the backward pass": (
        *(STEP, "loss_of(rows).backward()"),
        *("optimizer = torch.optim.Adam(model.parameters())", HOOKS),
    ),
    "copies of higher precision": (
        *(STEP, MASTERS),
        *(ADAM, "Adam(masters := [weight.detach().double() for weight in model.parameters()])"),
    ),
    "a chance that only training passes": ("ids):", SAMPLED, "model(rows[:, :-1])", "model(rows[:, :-1], 0.05)"),
    "rates of decay that start alike": (
        *("self.gru, self.head =", RATES),
        *("self.table(ids)", "self.table(ids) * self.rates.mean(1)"),
    ),
}


@pytest.mark.parametrize("case", RIGHT)
def test_an_unusual_step_that_is_right_raises_no_alarm(case, cli):
    assert "causal" in passed(cli(script(*RIGHT[case], text=MODEL + LOOP)))


def test_a_step_with_two_passes_is_checked_as_fully_as_one_with_one(cli):
    twice = "loss_of(rows).backward()", "(loss_of(rows) + loss_of(rows.flip(0))).backward()"

    assert passed(cli(script(*twice, text=MODEL + LOOP))) >= {"causal", "rows", "prefix", "labels", "padded loss"}
    assert_one_finding(cli, "labels", "fail", "cross_entropy", *twice, "rows[:, 1:]", "rows[:, :-1]", text=MODEL + LOOP)


def test_an_optimizer_that_never_steps_is_named_as_such(cli):
    two = ADAM, "Adam(model.gru.parameters()); other = torch.optim.SGD([model.table.weight, *model.head.parameters()])"

    assert "never stepped" in findings(cli(script(*two, text=MODEL + LOOP)))["optimizer"]["message"]


FOLDS = """
folds = torch.randint(1, 30, (3, 40, 24))
for fold in range(3):
    model = Model(30)
    optimizer = torch.optim.Adam(model.parameters())
    train_loader = torch.utils.data.DataLoader(folds[torch.arange(3) != fold].flatten(0, 1), 8)
    val_loader = torch.utils.data.DataLoader(folds[fold], 8)
    for rows in train_loader:
        optimizer.zero_grad(); F.cross_entropy(model(rows[:, :-1]).mT, rows[:, 1:]).backward(); optimizer.step()
"""


def test_each_fold_is_compared_with_its_own_held_out_rows(cli):
    assert "split" in passed(cli(script(text=MODEL + FOLDS)))


def test_a_file_that_the_script_saved_can_be_mapped_into_memory(cli):
    again = "torch.save(torch.ones(3), 'x'); assert torch.load('x', mmap=True).sum() == 3\nmodel, train_data ="

    assert "causal" in passed(cli(script("model, train_data =", again, text=MODEL + LOOP)))


PACKED = """
class Packed(Model):
    def forward(self, packed):
        return self.head(self.gru(packed._replace(data=self.table(packed.data)))[0].data)

def loss_of(rows):
    pack = nn.utils.rnn.pack_padded_sequence
    ids, labels = (pack(part, [7, 6, 4, 3], batch_first=True) for part in (rows, rows[:, 1:]))
    return F.cross_entropy(model(ids), labels.data)

model, train_data = Packed(11),"""


def test_a_model_that_is_handed_packed_rows_is_causal_if_it_only_recurs_forwards(cli):
    packed = "model, train_data = Model(11),", PACKED
    both = "batch_first=True), nn.Linear(E", "bidirectional=True), nn.Linear(2 * E"

    assert "causal" in passed(cli(script(*packed, "nn.Dropout(0.1)", "None", text=MODEL + LOOP)))
    assert cli(script(*packed, "nn.Dropout(0.1)", "None", *both, text=MODEL + LOOP)).status == 1


@pytest.mark.parametrize("option, total", [("reduce", ".mean()"), ("size_average", " / 80")])
def test_a_loss_may_be_given_its_older_options(option, total, cli):
    edits = "rows[:, 1:])", f"rows[:, 1:], {option}=False){total}", "(900, 4, 8)", "(900, 4, 21)"

    assert "labels" in passed(cli(script(*edits, text=MODEL + LOOP)))


TOY = """
class Toy(Model):
    def forward(self, source, target):
        state = self.words(source).sum(0, keepdim=True)
        return self.head(self.gru(self.table(target), state)[0])

model = Toy(5)
model.words = nn.Embedding(4, 8)
optimizer = torch.optim.Adam(model.parameters())
for _ in range(9000):
    logits = model(torch.tensor([0, 3, 2]), torch.tensor([0, 1]))
    optimizer.zero_grad(); F.cross_entropy(logits, torch.tensor([1, 4])).backward(); optimizer.step()
"""


def test_a_toys_source_is_not_taken_for_its_target(cli):
    done = cli(script(text=MODEL + TOY))

    assert "causal" in passed(done) and "5 tokens" in done.json["inferred"]


HALVES = """
windows = torch.randint(30, (6000,)).unfold(0, 80, 40)
train_data, val_data = torch.utils.data.random_split(torch.utils.data.TensorDataset(windows), [0.85, 0.15])
model = Model(30)
optimizer = torch.optim.Adam(model.parameters())
for (rows,) in torch.utils.data.DataLoader(train_data, 4):
    optimizer.zero_grad(); F.cross_entropy(model(rows[:, :-1]).mT, rows[:, 1:]).backward(); optimizer.step()
"""


def test_windows_that_are_split_at_random_must_not_overlap_even_by_half(cli):
    assert "split" in passed(cli(script("80, 40", "80, 80", text=MODEL + HALVES)))
    assert_one_finding(cli, "split", "warn", "random_split", text=MODEL + HALVES)
