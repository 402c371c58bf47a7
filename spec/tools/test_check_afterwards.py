"""What a script does after its first steps: its decoding, its later trainings, and what it must not get to do."""

import socket
from pathlib import Path

import pytest

from .scripts import LOOP, MODEL, assert_one_finding, findings, passed, script

pytestmark = pytest.mark.slow

WRITER = """
def write(model, prompt, temperature=0.7, top_k=3):
    while len(prompt) < 10**6:
        ids = torch.tensor([["abcdefghijk".index(c) for c in prompt]])
        logits = model(ids)[0, -1] / temperature
        logits[logits < logits.topk(top_k).values[-1]] = -torch.inf
        chances = logits.softmax(-1)
        prompt += "abcdefghijk"[torch.multinomial(chances, 1)]
"""
WRITING = MODEL + WRITER + LOOP.replace("split(4)]\n", "split(4)]\n    write(model, 'bcd')\n")
DRAW, CUT = "torch.multinomial(chances, 1)", "logits[logits < logits.topk(top_k).values[-1]] = -torch.inf"
TOP_P = (
    "ranked, order = logits.softmax(-1).sort(descending=True); logits[order[ranked.cumsum(0) {} > 0.9]] = -torch.inf"
)
RELOADED = "torch.save(model.state_dict(), 'm'); new = Model(11); new.load_state_dict(torch.load('m')); write(new"

OWN_TABLES = """class Table(nn.Module):
    def __init__(self, V, E):
        super().__init__()
        self.rows = nn.Embedding(V, E)

    def forward(self, ids):
        return self.rows(ids)

class Model("""

RIGHT = {
    "as it is": (),
    "greedy": (DRAW, "chances.argmax()"),
    "a sliding window": ("in prompt]", "in prompt[-3:]]"),
    "drawn without torch": (DRAW, "__import__('random').choices(range(11), chances.tolist())[0]"),
    "drawn among the top k": (CUT, "logits, best = logits.topk(top_k)", DRAW, f"best[{DRAW}]"),
    "several texts": ("    write(model, 'bcd')", "    for prompt in ['b', 'c', 'd', 'e']: write(model, prompt)"),
    "tied, with positions": (
        *(
            "nn.Linear(E, V)",
            "nn.Linear(E, V)\n        self.places = nn.Embedding(99, E); self.table.weight = self.head.weight",
        ),
        *("self.table(ids)", "self.table(ids) + self.places(torch.arange(ids.size(1)))"),
    ),
    "tied, with tables of its own kind": (
        *("nn.Embedding(V, E)", "Table(V, E)", "class Model(", OWN_TABLES, "nn.Linear(E, V)"),
        "nn.Linear(E, V)\n        self.places = Table(99, E); self.table.rows.weight = self.head.weight",
        *("self.table(ids)", "self.table(ids) + self.places(torch.arange(ids.size(1)))"),
    ),
    "top-p": (CUT, TOP_P.format("- ranked")),
    "from a checkpoint": ("    write(model", f"    {RELOADED}.eval()"),
}
WRONG = {
    "the first position": ("decoding", "fail", "multinomial", "[0, -1]", "[0, 0]"),
    "a softmax along the batch": ("decoding", "fail", "multinomial", CUT, "logits = logits[None].log_softmax(0)[0]"),
    "two softmaxes": ("decoding", "fail", "multinomial", CUT, "logits = logits.softmax(-1)"),
    "no softmax": ("decoding", "fail", "multinomial", "logits.softmax(-1)", "logits.clamp(min=1e-8)"),
    "a rank for an id": ("decoding", "fail", "multinomial", CUT, "logits = logits.topk(top_k).values"),
    "only the last token": ("decoding", "fail", "model(ids)", "in prompt]", "in prompt[-1:]]"),
    "times the temperature": ("decoding", "fail", "multinomial", "/ temperature", "* temperature"),
    "a top-p that leaves nothing": ("decoding", "fail", "chances =", CUT, TOP_P.format("")),
    "no temperature": ("decoding", "warn", "multinomial", " / temperature", ""),
    "filled with zero": ("decoding", "warn", "multinomial", "-torch.inf", "0"),
    "chances that are dropped": ("decoding", "warn", "softmax", DRAW, "logits.argmax()"),
    "evenly from the best": (
        "decoding",
        "warn",
        "choice",
        DRAW,
        "__import__('random').choice(chances.topk(3)[1].tolist())",
    ),
    "drawn without torch or temperature": (
        *("decoding", "warn", "choices", " / temperature", ""),
        *(DRAW, "__import__('random').choices(range(11), chances.tolist())[0]"),
    ),
    "by a new model": ("decoding", "warn", "model(ids)", "    write(model", "    write(Model(11).eval()"),
    "with dropout": ("mode", "warn", "model(ids)[0", "    write(model", "    write(model.train()"),
    "from a checkpoint, with dropout": ("mode", "warn", "model(ids)[0", "    write(model", f"    {RELOADED}"),
}


@pytest.mark.parametrize("case", RIGHT)
def test_a_sampler_on_text_that_is_right_passes(case, cli):
    assert "decoding" in passed(cli(script(*RIGHT[case], text=WRITING)))


@pytest.mark.parametrize("case", WRONG)
def test_a_fault_in_a_sampler_gets_one_finding_with_its_line(case, cli):
    assert_one_finding(cli, *WRONG[case], text=WRITING)


def test_the_sampler_is_watched_however_long_the_check_of_the_model_took(cli):
    pause = "if threading.current_thread() is not threading.main_thread() and next(first, 0): time.sleep(5)\n        "
    edits = (
        "import sys,",
        "first = iter([1])\nimport threading, time, sys,",
        "return self.head",
        f"{pause}return self.head",
    )

    assert "decoding" in passed(cli(script(*edits, text=WRITING)))


def test_the_loops_of_another_file_are_ended_too(cli):
    Path("library.py").write_text(WRITING.replace("[0, -1]", "[0, 0]"), encoding="utf-8")

    assert set(findings(cli(script(text="import library\nlibrary.main()")))) == {"decoding"}


def test_scoring_a_text_a_window_at_a_time_is_not_taken_for_decoding(cli):
    scoring = "split(4)]\n    for row in text.flatten().unfold(0, 5, 1): model(row[None])[0, -1].argmax()\n"

    assert "decoding" not in passed(cli(script("split(4)]\n", scoring)))


def test_a_prompt_must_not_end_in_the_token_that_ends_every_text(cli):
    ended = ("torch.randint(1, 11, (400, 8))", "F.pad(torch.randint(1, 11, (400, 7)), (0, 1))")

    assert "decoding" in passed(cli(script(*ended, text=WRITING)))
    assert "ends in token 0" in findings(cli(script(*ended, "'bcd'", "'bca'", text=WRITING)))["decoding"]["message"]


BEAMS = """
def write(model, prompt):
    beams = [(0.0, [1, 2])]
    for _ in range(50):
        longer = []
        for score, ids in beams:
            if ids[-1] == 0: longer.append((score, ids)); continue
            scores, tokens = model(torch.tensor([ids]))[0, -1].log_softmax(-1).topk(3)
            longer += [(score + float(more), ids + [int(token)]) for more, token in zip(scores, tokens)]
        beams = sorted(longer, reverse=True)[:3]
"""


def test_a_beam_search_sets_aside_a_hypothesis_that_has_ended(cli):
    beams = WRITER, BEAMS, "torch.randint(1, 11, (400, 8))", "F.pad(torch.randint(1, 11, (400, 7)), (0, 1))"

    assert not findings(cli(script(*beams, text=WRITING)))
    assert_one_finding(cli, "decoding", "warn", "topk(3)", *beams, "if ids[-1] == 0:", "if False:", text=WRITING)


BEAMS_AS_ROWS = """
@torch.no_grad()
def write(model, prompt):
    ids, scores = torch.tensor([[1, 2]]), torch.zeros(1)
    for _ in range(50):
        scores, places = (scores[:, None] + model(ids)[:, -1].log_softmax(-1)).flatten().topk(3)
        ids = torch.cat([ids[places // 11], places[:, None] % 11], dim=1)
"""


@pytest.mark.parametrize("search", [BEAMS, BEAMS_AS_ROWS], ids=["one at a time", "as rows"])
def test_a_beam_search_may_take_another_token_than_the_best(search, cli):
    assert not findings(cli(script(WRITER, search, text=WRITING)))


DELAYED = {
    "in the same function": ("    write(model,", "    time.sleep(6); generate(model,"),
    "in a later statement": (
        *("    write(model, 'bcd')", "    return model"),
        *("    main()", "    model = main()\ntime.sleep(6)\ngenerate(model, 'bcd')"),
    ),
}


@pytest.mark.parametrize("case", DELAYED)
def test_a_sampler_is_waited_for_however_slow_what_comes_before_it(case, cli):
    wrong = "import sys,", "import time, sys,", "def write(", "def generate(", "[0, -1]", "[0, 0]"

    assert_one_finding(cli, "decoding", "fail", "multinomial", *wrong, *DELAYED[case], text=WRITING)


STATEFUL = """
class Stateful(Model):
    def forward(self, ids, state=None):
        outputs, state = self.gru(self.dropout(self.table(ids)), state)
        return self.head(outputs), state.detach()

model, text, state = Stateful(11), torch.randint(11, (4, 9000)), None
optimizer = torch.optim.Adam(model.parameters())
for start in range(0, 8000, 7):
    logits, state = model(text[:, start : start + 7], state)
    optimizer.zero_grad()
    F.cross_entropy(logits.mT, text[:, start + 1 : start + 8]).backward()
    optimizer.step()
model.eval()
token, memory = torch.tensor([[1]]), None
for _ in range(500):
    logits, memory = model(token, memory)
    token = torch.distributions.Categorical(logits=logits).sample()
"""


@pytest.mark.parametrize(
    "edits, laws",
    [
        (("8000, 7", "8000, 2"), {"carried state"}),
        (("model(token, memory)", "model(token)"), {"decoding"}),
        (("model(token, memory)", "model(token, state[:, :1])"), {"decoding"}),
    ],
)
def test_a_state_goes_on_into_the_text_that_follows_it(edits, laws, cli):
    assert passed(cli(script(text=MODEL + STATEFUL))) >= {"carried state", "decoding"}
    assert set(findings(cli(script(*edits, text=MODEL + STATEFUL)))) == laws


def test_a_state_that_is_made_for_a_stream_must_move_on(cli):
    zeros = "(4, 9000)), None", "(4, 9000)), torch.zeros(1, 4, 8)"
    dropped = "logits, state = model(text", "logits, _ = model(text"

    assert "carried state" in passed(cli(script(*zeros, text=MODEL + STATEFUL)))
    assert "labels" in passed(cli(script(*dropped, text=MODEL + STATEFUL)))  # with no state at all, that is meant
    assert_one_finding(cli, "carried state", "warn", "self.gru(", *zeros, *dropped, text=MODEL + STATEFUL)


def test_evaluation_too_carries_a_state_only_into_the_text_that_follows(cli):
    scoring = """state = None
with torch.no_grad():
    for at in range(8000, 8900, 7):
        logits, state = model(text[:, at : at + 7], state)
        print(F.cross_entropy(logits.mT, text[:, at + 1 : at + 8]))
token, memory ="""
    edits = "token, memory =", scoring

    assert "carried state" in passed(cli(script(*edits, text=MODEL + STATEFUL)))
    assert_one_finding(cli, "carried state", "warn", "print(", *edits, "8900, 7", "8900, 40", text=MODEL + STATEFUL)


def test_a_state_is_followed_through_a_packed_batch(cli):
    packed = """packed = nn.utils.rnn.pack_padded_sequence(self.table(ids), lengths, True, False)
        outputs, state = self.gru(packed, state)
        outputs = nn.utils.rnn.pad_packed_sequence(outputs, True)[0]"""
    edits = "outputs, state = self.gru(self.dropout(self.table(ids)), state)", packed, "nn.Dropout(0.1)", "None"
    edits += (
        "packed = nn",
        "lengths = [max(1, ids.size(1) - (n == 0 < len(ids) - 1)) for n in range(len(ids))]; packed = nn",
    )

    assert "carried state" in findings(cli(script(*edits, "8000, 7", "8000, 20", text=MODEL + STATEFUL)))


def test_a_comprehension_is_ended_as_a_loop_is(cli):
    many = "    write(model, 'bcd')", "    texts = [write(model, 'bcd') for _ in range(10**6)]; texts[999_999]"

    assert passed(cli(script(*many, text=WRITING))) >= {"decoding", "ending"}


def test_a_prompt_is_read_once(cli):
    primed = (
        "for _ in range(500)",
        "prompt = torch.tensor([[1, 2, 3, 4]])\n_, memory = model(prompt)\nfor _ in range(500)",
    )
    again = "model(prompt)", "model(prompt)\nfor id in prompt.T: _, memory = model(id[None], memory)"

    assert "decoding" in passed(cli(script(*primed, text=MODEL + STATEFUL)))
    assert_one_finding(cli, "decoding", "warn", "self.gru(", *primed, *again, text=MODEL + STATEFUL)


def test_a_sampler_leaves_the_training_data_alone(cli):
    in_place = "torch.tensor([[1]])", "text[:1, :1].clone()", "token = torch.dist", "token[:] = torch.dist"

    assert "decoding" in passed(cli(script(*in_place, text=MODEL + STATEFUL)))
    assert_one_finding(cli, "decoding", "warn", "token[:] =", *in_place, ".clone()", "", text=MODEL + STATEFUL)


def test_a_sampler_passes_on_either_the_state_or_the_whole_text(cli):
    whole = (
        "token = torch.distributions.Categorical(logits=logits)",
        "token = torch.cat([token, torch.distributions.Categorical(logits=logits[:, -1:])",
        ".sample()",
        ".sample()], 1)",
    )

    assert "decoding" in passed(cli(script(*whole, "model(token, memory)", "model(token)", text=MODEL + STATEFUL)))
    assert_one_finding(cli, "decoding", "warn", "model(token, memory)", *whole, text=MODEL + STATEFUL)


def test_a_later_training_is_judged_too(cli):
    again = """
def train(model, optimizer):
    for rows in torch.randint(11, (10**4, 4, 8)):
        model.zero_grad()
        F.cross_entropy(model(rows[:, :-1]).mT, rows[:, 1:]).backward()
        optimizer.step()

first, second = Model(11), Model(11)
train(first, torch.optim.SGD(first.parameters()))
train(second, torch.optim.SGD(second.parameters()))
"""
    assert "optimizer" in passed(cli(script(text=MODEL + again)))
    [found] = findings(cli(script("second.parameters", "first.parameters", text=MODEL + again))).values()
    assert (found["law"], found["verdict"], found["message"][:14]) == ("optimizer", "fail", "in training 2,")


def test_a_barely_trained_model_is_sent_nowhere_even_on_a_connection_that_is_open(cli):
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f"import socket\nline = socket.create_connection({server.getsockname()})\nline.sendall(b'before')\n"

        assert "causal" in passed(cli(script(text=connect + MODEL + LOOP + "line.sendall(b'the model')")))

        with server.accept()[0] as line, line.makefile("rb") as received:
            assert received.read() == b"before"


PERIODIC = """
model, text = Model(11), torch.randint(1, 11, (9000, 4, 8))
optimizer = torch.optim.SGD(model.parameters())

def scores():
    model.eval()
    found = {}
    for name in ["first", "second"]:
        found[name] = sum(model(rows).sum().item() for rows in text[:50])
    model.train()
    return found

def main():
    for step, rows in enumerate(text):
        if step and step % 5000 == 0:
            print(scores()["second"])
        optimizer.zero_grad()
        F.cross_entropy(model(rows[:, :-1]).mT, rows[:, 1:]).backward()
        optimizer.step()
        if (step + 1) % 7000 == 0:
            write(model.eval(), "bcd")
            model.train(True)
            torch.save(model.state_dict(), "last.pt")
main()
"""
LATE = {
    "an evaluation leaves dropout off": ("mode", "fail", "model(rows[:, :-1])", "model.train()", "pass"),
    "a sample leaves dropout off": ("mode", "fail", "model(rows[:, :-1])", "model.train(True)", "pass"),
    "an evaluation with dropout": ("mode", "warn", "found[name]", "    model.eval()\n", ""),
    "a wrong sampler": ("decoding", "fail", "multinomial", "[0, -1]", "[0, 0]"),
    "a folder that is never made": ("ending", "warn", "torch.save", '"last.pt"', '"runs/last.pt"'),
    "a method that a tuple lacks": ("ending", "warn", "split()", 'scores()["second"]', "tuple(scores()).split()"),
    "a whole model loaded as weights": (
        *("ending", "warn", "torch.load", 'model.state_dict(), "last.pt")', 'model, "last.pt"); torch.load("last.pt")'),
    ),
    "a misspelt name": ("ending", "warn", "torch.save", "model.state_dict", "modle.state_dict"),
    "a call that the model does not take": ("ending", "warn", "self.table", "model(rows).sum", "model(rows / 1).sum"),
}


def test_what_a_loop_does_only_after_thousands_of_steps_is_watched_too(cli):
    assert passed(cli(script(text=MODEL + WRITER + PERIODIC))) >= {"mode", "decoding", "ending"}


@pytest.mark.parametrize("case", LATE)
def test_a_fault_after_thousands_of_steps_gets_one_finding_with_its_line(case, cli):
    assert_one_finding(cli, *LATE[case], text=MODEL + WRITER + PERIODIC)


def test_an_error_that_comes_of_ending_the_loops_early_is_no_finding(cli):
    late = "        if step == 8000: best = 1\n    print(best, torch.load('step8000.pt'))\nmain()"

    assert "ending" not in passed(cli(script("\nmain()", f"\n{late}", text=MODEL + WRITER + PERIODIC)))


def test_a_text_starts_as_those_of_training_did(cli):
    started = ("torch.randint(1, 11, (400, 8))", "F.pad(torch.randint(1, 11, (400, 7)), (1, 0))")

    assert "decoding" in passed(cli(script(*started, "'bcd'", "'abc'", text=WRITING)))
    assert "started with token 0" in findings(cli(script(*started, text=WRITING)))["decoding"]["message"]


def test_the_sampler_is_watched_however_slow_a_step_is(cli):
    slow = ("        optimizer.step()", "        optimizer.step(); __import__('time').sleep(2)")

    assert "decoding" in passed(cli(script(*slow, text=MODEL + WRITER + PERIODIC), "--time-limit=9"))


def test_the_sampler_is_watched_however_slow_each_token_is(cli):
    slow = "        chances =", "        __import__('time').sleep(0.9)\n        chances ="
    late = "    write(model, 'bcd')", "    __import__('time').sleep(2); write(model, 'bcd')"

    assert "decoding" in passed(cli(script(*slow, *late, text=WRITING)))


def test_a_name_that_is_defined_nowhere_is_found_without_reaching_it(cli):
    report = "def report(loss):\n    print(math.exp(loss))\n\ndef main():"
    called = "        model.eval()\n", "        model.eval()\n        if epoch == 900: report(loss)\n"
    assigned_later = (
        "        model.eval()\n",
        "        model.eval()\n        if epoch == 800: global math; import math\n",
    )

    assert_one_finding(cli, "ending", "warn", "math.exp", "def main():", report, *called)
    assert "ending" in passed(cli(script("def main():", report)))
    assert "ending" in passed(cli(script("def main():", report, *called, *assigned_later)))
    assert "ending" in passed(cli(script("def main():", f"from os import *\n{report}", *called, "math.exp", "getenv")))


def test_another_training_loop_gets_time_of_its_own(cli):
    slow = """    model, optimizer = (second := Model(11)), torch.optim.SGD(second.parameters())
    for rows in text.split(4):
        F.cross_entropy(model(rows[:, :-1]).mT, rows[:, 1:]).backward()
        __import__("time").sleep(2.5)
        optimizer.step()
        optimizer.zero_grad()
    write(model.eval(), 'bcd')"""

    assert "decoding" in passed(cli(script("    write(model, 'bcd')", slow, text=WRITING)))
