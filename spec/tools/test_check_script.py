"""`minillm check train.py`: a whole script, as its author would run it."""

import json
from pathlib import Path

import pytest

from .scripts import LOOP, MODEL, assert_one_finding, findings, passed, script

pytestmark = pytest.mark.slow

ZERO, BACK, STEP = "optimizer.zero_grad()", "loss.backward()", "optimizer.step()"
CLIP, NEXT = "nn.utils.clip_grad_norm_(model.parameters(), 1.0)", "\n            "
FLAT = "logits.flatten(0, 1), labels.flatten()"
BY_HAND = "-logits.log_softmax(-1).gather(-1, labels[..., None]).mean()"
ADAM, EPOCHS = "optimizer = torch.optim.Adam(model.parameters())", ("range(10**6)", "range(epochs)")
SCALED = (ADAM, f"{ADAM}; scaler = torch.amp.GradScaler('cpu')", BACK, "scaler.scale(loss).backward()")
SCALED += (STEP, "scaler.step(optimizer); scaler.update()")
EACH_STEP, EACH_EPOCH = (STEP, f"{STEP}; plan.step()"), ("model.eval()", "model.eval(); plan.step()")


def planned(scheduler):
    return *EPOCHS, ADAM, f"epochs = 9000; {ADAM}; plan = torch.optim.lr_scheduler.{scheduler}"


PADDED = "rows = rows * (torch.arange(8) < torch.tensor([[3], [8], [4], [5]])); ids, labels"


RIGHT = {
    "as it is": (),
    "cleared after the step": (ZERO, "pass", STEP, f"{STEP}; model.zero_grad(set_to_none=False)"),
    "accumulation": (ZERO, "pass", STEP, f"if step % 4 == 3: {STEP}; {ZERO}"),
    "two optimizers and a frozen table": (
        "optimizer = torch.optim.Adam(model.parameters())",
        "model.table.requires_grad_(False); "
        "optimizer, other = (torch.optim.SGD(m.parameters()) for m in (model.gru, model.head))",
        STEP,
        f"{STEP}; other.step(); other.zero_grad()",
    ),
    "clipping only to log": (CLIP, "pass", STEP, f"{STEP}; nn.utils.clip_grad_norm_(model.parameters(), float('inf'))"),
    "classes in the middle": (FLAT, "logits.mT, labels"),
    "shifted in the loss": ("model(ids)", "model.forward(rows)[:, :-1]"),
    "log-probabilities": ("cross_entropy(logits.", "nll_loss(logits.log_softmax(-1)."),
    "padding ignored": ("ids, labels", PADDED, FLAT, f"{FLAT}, ignore_index=0"),
    "padding masked by hand": ("ids, labels", PADDED, FLAT, "logits[labels > 0], labels[labels > 0]"),
    "a mean of the losses that count": (
        *("ids, labels", PADDED),
        *(f"{FLAT})", f"{FLAT}, reduction='none')[labels.flatten() > 0].mean()"),
    ),
    "a loss written by hand": (f"F.cross_entropy({FLAT})", BY_HAND),
    "a sum divided by its labels": (FLAT + ")", f"{FLAT}, reduction='sum') / 76", "(400, 8)", "(400, 20)"),
    "unscaled before clipping": (*SCALED, CLIP, f"scaler.unscale_(optimizer); {CLIP}"),
    "a schedule in epochs": (*planned("CosineAnnealingLR(optimizer, epochs)"), *EACH_EPOCH),
    "a schedule in batches": (*planned("OneCycleLR(optimizer, 0.01, epochs * 100)"), *EACH_STEP),
    "a slow decay at each batch": (*planned("ExponentialLR(optimizer, 0.999)"), *EACH_STEP),
    "a warm-up": (ZERO, f"{ZERO}; optimizer.param_groups[0]['lr'] = step / 100"),
    "written for a GPU": (
        "Model(11),",
        "Model(11).to('cuda'),",
        "model(ids)",
        "model(ids.cuda())",
        "model(rows)",
        "model(rows.cuda())",
    ),
}


@pytest.mark.parametrize("case", RIGHT)
def test_a_right_script_raises_no_alarm(case, cli):
    assert passed(cli(script(*RIGHT[case]))) >= {"causal", "rows", "updates", "optimizer", "mode", "loss", "labels"}


# The law, its verdict, a part of the line that it must name, and the edits.
WRONG = {
    "no zero_grad": ("updates", "fail", STEP, ZERO, "pass"),
    "cleared before the step": ("updates", "fail", STEP, CLIP, ZERO),
    "cleared while accumulating": ("updates", "fail", BACK, STEP, f"if step % 4 == 3: {STEP}"),
    "a new optimizer each epoch": ("optimizer", "warn", STEP, "model.train()", f"model.train(); {ADAM}"),
    "clipped while scaled": ("clipping", "fail", CLIP, *SCALED),
    "a forgotten schedule": ("schedule", "warn", "plan =", *planned("StepLR(optimizer, 1)")),
    "epochs stepped as batches": (
        "schedule",
        "warn",
        "plan =",
        *planned("CosineAnnealingLR(optimizer, epochs)"),
        *EACH_STEP,
    ),
    "a decay at each batch": ("schedule", "warn", "plan =", *planned("StepLR(optimizer, 5)"), *EACH_STEP),
    "batches stepped as epochs": (
        *("schedule", "warn", "plan ="),
        *(*planned("OneCycleLR(optimizer, 0.01, epochs * 100)"), *EACH_EPOCH),
    ),
    "a squared error": (
        "loss",
        "warn",
        "mse",
        f"F.cross_entropy({FLAT})",
        "F.mse_loss(logits, F.one_hot(labels, 11) / 1)",
    ),
    "every label ignored": (
        "loss",
        "fail",
        BACK,
        "labels.flatten()",
        "labels.flatten() if step else 0 * ids.flatten() - 100",
    ),
    "probabilities in a loss written by hand": (
        *("loss", "warn", "loss =", f"F.cross_entropy({FLAT})", BY_HAND.replace("log_softmax", "softmax")),
    ),
    "another axis in a loss written by hand": (
        *("loss", "fail", "loss =", f"F.cross_entropy({FLAT})", BY_HAND.replace("softmax(-1)", "softmax(1)")),
    ),
    "dropout left off by an evaluation at the foot of the last epoch": (
        *("mode", "fail", "logits =", "range(10**6)", "range(2)"),
        *(STEP, f"{STEP}{NEXT}if step % 50 == 49: model.eval()"),
    ),
    "padding counted in the mean": (
        *("loss", "warn", "loss =", "ids, labels", PADDED),
        *(f"{FLAT})", f"{FLAT}, ignore_index=0, reduction='none').mean()"),
    ),
    "no step": ("updates", "fail", BACK, STEP, "pass"),
    "no backward pass": ("updates", "fail", STEP, BACK + NEXT + CLIP, "pass"),
    "a layer added too late": (
        "optimizer",
        "fail",
        STEP,
        "    for epoch",
        "    model.head = nn.Linear(8, 11)\n    for epoch",
        ZERO,
        "model.zero_grad()",
    ),
    "clipped too early": ("clipping", "fail", CLIP, CLIP, "pass", BACK, CLIP + NEXT + BACK),
    "clipped too late": ("clipping", "fail", CLIP, CLIP + NEXT + STEP, STEP + NEXT + CLIP),
    "left in evaluation mode": ("mode", "fail", "model(ids)", "model.train()", "pass"),
    "evaluated with dropout": ("mode", "warn", "scores =", "model.eval()", "pass"),
    "evaluated with dropout that is later removed": (
        *("mode", "warn", "scores =", "model.eval()", "pass"),
        *("split(4)]\n", "split(4)]\n    model.dropout = nn.Identity()\n"),
    ),
    "labels not shifted": ("labels", "fail", "cross_entropy", "rows[:, 1:]", "rows[:, :-1]"),
    "each row rolled": ("labels", "fail", "cross_entropy", "rows[:, :-1], rows[:, 1:]", "rows, rows.roll(-1, 1)"),
    "the batch rolled": ("labels", "fail", "cross_entropy", "rows[:, :-1], rows[:, 1:]", "rows, rows.roll(-1)"),
    "labels shifted twice": ("labels", "fail", "cross_entropy", FLAT, "logits[:, :-1].mT, labels[:, 1:]"),
    "labels flattened by columns": ("labels", "fail", "cross_entropy", "labels.flatten()", "labels.T.flatten()"),
    "softmax before the loss": ("loss", "fail", "softmax", "model(ids)", "model(ids).softmax(-1)"),
    "nll_loss on logits": ("loss", "fail", "nll_loss", "cross_entropy", "nll_loss"),
    "classes by a reshape": ("loss", "fail", "cross_entropy", FLAT, "logits.reshape(4, 11, 7), labels"),
    "log_softmax along time": ("loss", "fail", "log_softmax", "model(ids)", "model(ids).log_softmax(1)"),
    "padding in the loss": ("padded loss", "warn", "cross_entropy", "ids, labels", PADDED),
    "a rate of 0": ("updates", "warn", STEP, "Adam(model.parameters()", "Adam(model.parameters(), 0"),
    "a mean divided again": ("loss", "warn", "/ 76", FLAT + ")", FLAT + ") / 76", "(400, 8)", "(400, 20)"),
    "unshifted by hand": (
        "labels",
        "fail",
        "gather",
        f"F.cross_entropy({FLAT})",
        BY_HAND,
        "rows[:, 1:]",
        "rows[:, :-1]",
    ),
    "windows in order": ("batches", "warn", "cross_entropy", "(400, 8))", "(400,)).unfold(0, 8, 1)"),
    "seeded in the loop": (
        *("batches", "warn", "randint", "ids, labels"),
        "torch.manual_seed(0); rows = text[torch.randint(400, (4,))]; ids, labels",
    ),
    "no batch_first": ("rows", "fail", "self.gru(", ", batch_first=True", ""),
}


@pytest.mark.parametrize("case", WRONG)
def test_a_fault_gets_one_finding_with_its_line(case, cli):
    assert_one_finding(cli, *WRONG[case])


def test_two_faults_under_one_law_are_both_reported(cli):
    edits = (
        "model.train()",
        "model.eval()",
        "        model.eval()\n        with",
        "        model.train()\n        with",
    )

    mode = findings(cli(script(*edits)))["mode"]

    assert [(each["verdict"], "scores" in each["line"]) for each in (mode, *mode["others"])] == [
        ("fail", False),
        ("warn", True),
    ]
    assert "WARN mode" in cli("check train.py").out


TRANSLATOR = """
import torch, torch.nn.functional as F
from torch import nn

class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.places, self.head = nn.Embedding(13, 8), nn.Embedding(9, 8), nn.Linear(8, 13)
        self.stack = nn.Transformer(8, 2, 1, 1, 16, dropout=0.0, batch_first=True)

    def embed(self, ids):
        return self.table(ids) + self.places.weight[: ids.size(1)]

    def encode(self, source):
        return self.stack.encoder(self.embed(source))

    def decode(self, memory, ids, mask):
        return self.stack.decoder(self.embed(ids), memory, mask)

model = Translator()
optimizer = torch.optim.SGD(model.parameters())
while True:
    source, target = torch.randint(13, (4, 5)), torch.randint(13, (4, 8))
    logits = model.head(model.decode(model.encode(source), target[:, :-1], torch.ones(7, 7).triu(1).bool()))
    F.cross_entropy(logits.mT, target[:, 1:]).backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def test_a_model_is_called_with_the_scripts_own_methods_and_masks(cli):
    assert passed(cli(script(text=TRANSLATOR))) >= {"causal", "source", "labels", "residuals"}
    assert set(findings(cli(script("triu(1)", "triu(2)", text=TRANSLATOR)))) == {"causal"}


GREEDY = """
memory, text = model.encode(source[:3]), torch.ones(3, 1, dtype=torch.long)
for _ in range(8):
    ids = text
    mask = torch.ones(ids.size(1), ids.size(1)).triu(1).bool()
    logits = model.head(model.decode(memory, ids, mask))
    text = torch.cat([text, logits[:, -1:].argmax(-1)], dim=1)
"""


def test_a_decoder_without_a_cache_reads_its_whole_text_although_it_attends_to_its_source(cli):
    text = TRANSLATOR + GREEDY

    assert "decoding" in passed(cli(script(text=text)))
    assert_one_finding(cli, "decoding", "fail", "model.decode(memory", "ids = text", "ids = text[:, -1:]", text=text)


def test_answers_need_a_start_token_and_keep_their_end_token(cli):
    def answers(start, cut, longest=(6, 7)):
        rows = f"[torch.tensor([*{start}, *torch.randint(3, 13, (n,)), 2]) for n in (2, 2, 3, 3, 3, next(longest))]"
        padded = f"nn.utils.rnn.pad_sequence({rows}, batch_first=True)[:, :{cut}]"
        return script(
            *("torch.randint(13, (4, 5)), torch.randint(13, (4, 8))", f"torch.randint(13, (6, 5)), {padded}"),
            *("model = Translator()", f"model, longest = Translator(), __import__('itertools').cycle({longest})"),
            *("ones(7, 7)", "ones([target.size(1) - 1] * 2)", "target[:, 1:])", "target[:, 1:], ignore_index=0)"),
            text=TRANSLATOR,
        )

    assert "labels" in passed(cli(answers([1], None)))
    assert "first token of each answer" in findings(cli(answers([], None)))["labels"]["message"]
    assert "lose their last token, 2" in findings(cli(answers([1], -1)))["labels"]["message"]
    assert "lose their last token, 2" in findings(cli(answers([1], -1, [4, 5])))["labels"]["message"]


def test_a_windows_one_label_is_not_its_own_last_token(cli):
    window = ("(ids)))[0])", "(ids)))[0][:, -1])", "logits.flatten(0, 1), labels.flatten()")

    assert "labels" not in findings(cli(script(*window, "logits, labels[:, -1]")))
    assert findings(cli(script(*window, "logits, ids[:, -1]")))["labels"]["verdict"] == "fail"


def test_a_sources_padding_must_be_masked_if_its_length_varies(cli):
    padded = (
        *("torch.randint(13, (4, 5)),", "F.pad(torch.randint(1, 13, (4, 3)), (0, next(pads))),"),
        *("model = Translator()", "model, pads = Translator(), __import__('itertools').cycle([2, 3])"),
    )
    masked = (
        *("def encode(self, source):", "def encode(self, source, pad):"),
        *("self.embed(source))", "self.embed(source), src_key_padding_mask=pad)"),
        *("ids, mask):", "ids, pad, mask):", "memory, mask)", "memory, mask, memory_key_padding_mask=pad)"),
        *("model.encode(source), target[:, :-1],", "model.encode(source, source == 0), target[:, :-1], source == 0,"),
    )

    assert "padding" in passed(cli(script(*padded, *masked, text=TRANSLATOR)))
    assert set(findings(cli(script(*padded, text=TRANSLATOR)))) == {"padding"}


def test_a_model_that_trains_itself_on_one_row_without_a_batch_axis_is_understood(cli):
    learner = """
class Learner(Model):
    def learn(self, row):
        optimizer.zero_grad()
        F.cross_entropy(self(row[:-1]), row[1:]).backward()
        optimizer.step()

    def forward(self, ids):
        return super().forward(ids.view(1, len(ids)))[0]

model = Learner(11)
optimizer = torch.optim.SGD(model.parameters())
while True:
    model.learn(torch.randint(11, (9,)))
"""
    assert passed(cli(script(text=MODEL + learner))) >= {"causal", "labels", "mode"}
    assert set(findings(cli(script(text=MODEL + learner + "    model.eval()")))) == {"mode"}


def notebook(*cells):
    cells = [{"cell_type": "markdown", "source": "# Title"}] + [{"cell_type": "code", "source": c} for c in cells]
    Path("book.ipynb").write_text(json.dumps({"cells": cells}), encoding="utf-8")
    return "check book.ipynb --json"


def test_a_notebook_runs_without_its_shell_lines_and_magics_and_its_last_model_is_checked(cli):
    start = [
        "!rm sums.txt\n%matplotlib inline\nif True:\n    files = !ls\nrest = (7\n%2)",
        "%%bash\nrm text.txt",
        "import colab",
    ]
    second = MODEL.replace("batch_first=True", "batch_first=True, bidirectional=True").replace("r(E, V)", "r(2 * E, V)")

    found = findings(
        cli(notebook(*start, MODEL.replace("[0])", "[0]).softmax(-1)"), LOOP, second, "assert rest\n%time main()"))
    )

    assert (set(found), Path(found["causal"]["location"]).name) == ({"causal", "logits"}, "book.ipynb[cell 7]:12")
    assert (found["logits"]["verdict"], found["logits"]["message"][:14]) == ("warn", "in training 1,")
    assert "self.gru(" in found["causal"]["line"] and Path("sums.txt").exists() and Path("text.txt").exists()


def test_a_notebook_may_write_a_file_and_run_it(cli):
    assert "causal" in passed(cli(notebook(f"%%writefile model.py\n{MODEL}", "%run model.py", LOOP)))
    assert not Path("model.py").exists()


def test_a_bigram_model_that_a_script_trains_may_be_meant(cli):
    bigram = ("self.gru(self.dropout(self.table(ids)))[0]", "self.dropout(self.table(ids))")

    assert findings(cli(script(*bigram, "nn.GRU(E, E, batch_first=True)", "None")))["past"]["verdict"] == "warn"
    assert findings(cli(script(*bigram)))["gradients"]["verdict"] == "fail"


def test_a_trial_of_autograd_or_of_another_model_before_the_training_is_no_part_of_it(cli):
    trials = "torch.ones(1, requires_grad=True).backward()\nModel(5)(torch.tensor([[1]])).sum().backward()\n"

    assert passed(cli(script(text=MODEL + trials + LOOP))) >= {"causal", "updates", "optimizer"}


def test_a_script_whose_paths_start_in_its_own_folder_is_run_from_there(cli):
    Path("src").mkdir()
    script("def main():", "open('../sums.txt').close()\ndef main():")
    Path("train.py").rename("src/train.py")

    assert "causal" in passed(cli("check src/train.py --json"))


def test_a_script_in_a_subfolder_imports_from_the_current_folder(cli):
    Path("training").mkdir()
    Path("network.py").write_text(MODEL, encoding="utf-8")
    Path("training/train.py").write_text(f"from network import *\n{LOOP}", encoding="utf-8")

    assert "causal" in passed(cli("check training/train.py --json"))


def test_a_data_set_must_not_count_windows_that_run_past_its_text(cli):
    windows = """
class Windows(torch.utils.data.Dataset):
    text = torch.randint(11, (8000,))
    def __len__(self): return 8000 // 9
    def __getitem__(self, n): return self.text[9 * n : 9 * n + 9]
"""
    text = MODEL + windows + LOOP.replace("DataLoader(text", "DataLoader(Windows()")

    assert "batches" in passed(cli(script(text=text)))
    assert_one_finding(cli, "batches", "warn", "__len__", "// 9", "// 9 + 1", text=text)


def test_rows_that_are_cut_from_one_stretch_of_text_are_not_taken_for_a_roll(cli):
    stretch = "flat = torch.randint(11, (33,)); ids, labels = flat[:-1].view(4, 8), flat[1:].view(4, 8)"

    assert "labels" in passed(cli(script("ids, labels = rows[:, :-1], rows[:, 1:]", stretch)))
    always = stretch.replace("torch.randint(11, (33,))", "torch.tensor([0, *range(1, 11), *range(10), *range(11), 0])")
    assert "labels" in passed(cli(script("ids, labels = rows[:, :-1], rows[:, 1:]", always)))


def test_logits_may_come_as_columns(cli):
    head = "self.head(self.gru(self.dropout(self.table(ids)))[0])"
    columns = "(self.head.weight @ self.gru(self.table(ids))[0].mT + self.head.bias[:, None]).mT"
    text = MODEL.replace(head, columns).replace("nn.Dropout(0.1)", "None") + LOOP

    assert passed(cli(script(text=text))) >= {"causal", "loss", "labels"}
    assert_one_finding(cli, "labels", "fail", "cross_entropy", "rows[:, 1:]", "rows[:, :-1]", text=text)


def test_a_layer_that_is_built_at_each_call_gets_one_failure_and_is_no_model_of_its_own(cli):
    done = cli(script("self.table(ids)", "nn.LayerNorm(8)(self.table(ids))"))

    assert (set(findings(done)), json.loads(done.out)["model"]) == ({"registered"}, "Model")


def test_a_source_that_equals_its_target_is_not_taken_for_it(cli):
    tables = ("self.embed(source)", "self.own(source) + self.places.weight[: source.size(1)]", "        self.stack =")
    copying = ("    logits =", "    source = target[:, :-1].clone()\n    logits =")

    done = cli(
        script(*tables, "        self.own = nn.Embedding(13, 8)\n        self.stack =", *copying, text=TRANSLATOR)
    )

    assert passed(done) >= {"causal", "source", "labels"}


def test_positions_that_generation_uses_must_be_trained(cli):
    model = "import minillm, torch, torch.nn.functional as F\nfrom torch import nn\n"
    model += "class Model(minillm.DecoderLM):\n    generate = minillm.model.decoding.generate\n"
    model = model.replace("import minillm", "import minillm.model.decoding")

    def checked(context):
        return cli(script("Model(11)", f"Model(minillm.LMConfig(11, layers=1, context={context}))", text=model + LOOP))

    assert "generation" in passed(checked(8))
    assert "training shows 7 positions" in findings(checked(16))["generation"]["message"]


def test_arguments_go_after_two_dashes(cli):
    assert (
        cli(script("Model(11),", "Model(int(sys.argv[2])),"), "--", "--json", "17").json["inferred"].count("17 tokens")
    )


def test_a_script_that_never_trains_ends_at_the_time_limit(cli):
    waiting = "import time\nwhile True:\n    try: time.sleep(99)\n    except: pass"

    cli(script(text=waiting), "--time-limit=1").assert_refused("no training step within the limit of 1 seconds")


def test_without_training_the_model_that_was_built_is_checked_or_the_classes_are_listed(cli):
    assert "nothing trains" in cli(script(text=MODEL + "model = Model(11)")).json["inferred"]
    done = cli(script(text=MODEL))
    assert (done.status, done.err.splitlines()[-1]) == (2, '  minillm check "train.py:Model(V=...)"')


def test_a_crash_before_training_is_refused_with_its_line(cli):
    cli(script("Model(11),", "Model(),")).assert_refused("train.py, line 15: it raised TypeError")
    cli(script(text="import os; os._exit(0)")).assert_refused("ended with status 0 before there was a report")


def test_a_crash_in_the_second_step_is_no_pass(cli):
    done = cli(script(STEP, f"{STEP}; assert not step"))

    [updates] = [each for each in json.loads(done.out)["results"] if each["law"] == "updates"]
    assert (done.status, updates["crashed"]) == (1, True) and "assert not step" in updates["line"]


def test_a_name_is_found_without_sitting_through_training(cli):
    script("def main():", "if True:", '\nif __name__ == "__main__":\n    main()', "after = Model(13)\nwhile True: pass")

    assert "11 tokens" in cli("check train.py:model --json").json["inferred"]
    assert "V=13" in cli("trace train.py:after").out


LIGHTNING = """
import lightning
class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Model(11)

    def training_step(self, rows):
        return F.cross_entropy(self.model(rows[:, :-1]).mT, rows[:, 1:])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

lightning.Trainer(gradient_clip_val=1).fit(Lit(), torch.utils.data.DataLoader(torch.randint(11, (400, 8)), 4))
"""
TRAINER = """
import torch, transformers as t
rows = [{"input_ids": row[:-1], "labels": row[:-1]} for row in torch.randint(1, 30, (400, 8))]
config = t.GPT2Config(vocab_size=30, n_embd=8, n_head=2, n_layer=1, n_positions=16, eos_token_id=0, bos_token_id=0)
model = t.GPT2LMHeadModel(config)
t.Trainer(model, t.TrainingArguments("out", save_steps=1, gradient_accumulation_steps=2), train_dataset=rows).train()
"""


@pytest.mark.parametrize(
    "package, text, edit",
    [
        ("lightning", MODEL + LIGHTNING, ("rows[:, 1:]", "rows[:, :-1]")),
        ("accelerate", TRAINER, ('"labels": row[:-1]', '"labels": row[1:]')),
    ],
    ids=["lightning", "transformers"],
)
def test_a_frameworks_loop_is_watched_too(package, text, edit, cli):
    pytest.importorskip(package)

    assert passed(cli(script(text=text))) >= {"causal", "updates", "optimizer", "clipping", "mode", "labels"}
    [found] = findings(cli(script(*edit, text=text))).values()
    assert (found["law"], Path(found["location"]).name.partition(":")[0]) == ("labels", "train.py")


def test_data_that_is_prepared_after_the_optimizer_is_not_watched(cli):
    preparation = "[torch.tensor([n]).view(1) for n in range(30_000)]; assert not sys.getprofile()\n    for epoch"

    assert passed(cli(script("for epoch", preparation))) >= {"causal", "labels", "updates", "mode"}


def test_a_mask_of_the_sources_that_no_step_reads_is_named(cli):
    made = "    logits =", "    src_mask = torch.arange(5) > torch.tensor([[4], [3], [2], [1]])\n    logits ="
    read = "encode(self, source)", "encode(self, source, pad)", "model.encode(source)", "model.encode(source, src_mask)"
    used = "self.embed(source))", "self.embed(source), src_key_padding_mask=pad)"
    left_over = "while True:", "src_mask = torch.arange(5) > 2\nwhile True:"

    assert_one_finding(cli, "padding", "warn", "src_mask =", *made, *read, text=TRANSLATOR)
    assert not findings(cli(script(*made, *read, *used, text=TRANSLATOR)))
    assert not findings(cli(script(*left_over, text=TRANSLATOR)))


def test_a_schedule_by_hand_must_be_given_the_step(cli):
    scheduled = (
        *("def main():", "last = 900\ndef rate_at(step): return 0.1 * (step + 1) / last\ndef main():"),
        *("optimizer.zero_grad()", "optimizer.zero_grad(); lr = rate_at(step); optimizer.param_groups[0]['lr'] = lr"),
    )

    assert not findings(cli(script(*scheduled)))
    assert_one_finding(cli, "schedule", "warn", "rate_at(last)", *scheduled, "= rate_at(step)", "= rate_at(last)")


def test_an_end_token_that_is_also_the_padding_must_still_be_taught(cli):
    ended = (
        *("def forward(self, ids):", "def forward(self, ids, attention_mask=None):"),
        "ids, labels = rows[:, :-1], rows[:, 1:]",
        "mask = torch.arange(8) < torch.tensor([[8], [7], [6], [5]]); ids = rows * mask.roll(-1, 1); ids[:, -1] = 0"
        "\n            labels = F.pad(ids.masked_fill(~mask, -100)[:, 1:], (0, 1), value=-100)",
        *("model(ids)", "model(ids, mask)"),
    )

    assert "padded loss" in passed(cli(script(*ended)))
    assert "end token, 0" in findings(cli(script(*ended, "~mask", "ids == 0")))["padded loss"]["message"]


MASKED = "def forward(self, ids):", "def forward(self, ids, attention_mask=None):", "model(ids)", "model(ids, mask)"


def test_the_end_token_that_the_model_names_is_taught_where_it_ends_every_row(cli):
    ended = (
        *("    optimizer = ", "    model.eos_id = 0; optimizer = ", "ids, labels = rows[:, :-1], rows[:, 1:]"),
        "count = torch.tensor([[7], [6], [5], [4]]); ids = rows * (torch.arange(8) < count)"
        "\n            labels = F.pad(ids.masked_fill(torch.arange(8) > count, -100)[:, 1:], (0, 1), value=-100)",
    )

    assert "padded loss" in passed(cli(script(*ended)))
    assert "end token, 0" in findings(cli(script(*ended, "> count", ">= count")))["padded loss"]["message"]


def test_an_attention_mask_of_numbers_is_one_for_the_tokens_that_are_read(cli):
    padded = (
        *MASKED,
        "ids, labels",
        PADDED,
        FLAT,
        f"{FLAT}, ignore_index=0",
        "logits =",
        "mask = (ids > 0) * 1; logits =",
    )
    used = (
        "self.table(ids)",
        "self.table(ids) if attention_mask is None else self.table(ids) + attention_mask[..., None]",
    )

    assert "is 0 for every" not in cli(script(*padded, *used)).out
    assert "is 0 for every" in findings(cli(script(*padded, *used, "ids > 0", "ids == 0")))["padding"]["message"]


def test_a_label_that_the_model_is_sure_of_counts_although_it_has_no_gradient(cli):
    sure = "    optimizer = ", "    model.head.bias.data[3] = 500\n    optimizer = "

    assert "padded loss" not in findings(cli(script(*sure)))


def test_a_seed_in_a_constructor_must_not_give_layers_the_same_weights(cli):
    layer = "class Layer(nn.Linear):\n    def __init__(self): torch.manual_seed(1); super().__init__(8, 8)\n"
    seeded = (
        *(
            "class Model",
            f"{layer}\nclass Model",
            "self.table(ids)",
            "self.second(self.first(self.table(ids)).tanh()).tanh()",
        ),
        *("self.gru, self.head =", "self.first, self.second = Layer(), nn.Linear(8, 8); self.gru, self.head ="),
    )

    assert not findings(cli(script(*seeded)))
    assert_one_finding(cli, "sharing", "warn", "manual_seed", *seeded, "nn.Linear(8, 8);", "Layer();")
