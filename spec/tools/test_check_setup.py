"""How a script builds its model, and what its training shows of how the model is meant."""

from pathlib import Path

import pytest

from .scripts import assert_one_finding, findings, passed, script

pytestmark = pytest.mark.slow

BUILT = """
        self.gain = nn.Parameter(torch.empty(E)); nn.init.ones_(self.gain)
        self.places = nn.Parameter(torch.stack([torch.arange(20.0).sin()] * E).T.contiguous())
        self.gru, self.head ="""
SIZED = "hidden_size, vocab_size = 8, 11\ndef build(vocab_size, hidden_size): return Model(vocab_size, hidden_size)\n"
SETUP = (
    *("\n        self.gru, self.head =", BUILT, "self.table(ids)", "self.table(ids) * self.gain + self.places[0]"),
    *("def main", SIZED + "def main", "Model(11)", "build(vocab_size, hidden_size)"),
)
WRONG = {
    "a weight that is left empty": ("initialisation", "fail", "self.gain =", "; nn.init.ones_(self.gain)", ""),
    "one from the old constructor": (
        *("initialisation", "fail", "self.gain =", "torch.empty(E)); nn.init.ones_(self.gain)", "torch.Tensor(E))"),
    ),
    "one vector for every position": (
        *("initialisation", "warn", "self.places =", "arange(20.0)", "arange(8.0)"),
        *(".T.contiguous()", ".contiguous()"),
    ),
    "one falling vector for every position": (
        *("initialisation", "warn", "self.places =", "arange(20.0).sin()", "arange(8.0).neg()"),
        *(".T.contiguous()", ".contiguous()"),
    ),
    "two sizes swapped": (
        *("arguments", "warn", "= build(", "= 8, 11", "= 12, 11"),
        *("= build(vocab_size, hidden_size)", "= build(hidden_size, vocab_size)"),
    ),
    "a size of another kind": (
        *("arguments", "warn", "= build(", "hidden_size, vocab_size = 8", "n_heads, vocab_size = 8"),
        *("= build(vocab_size, hidden_size)", "= build(vocab_size, n_heads)"),
    ),
}


def test_a_model_that_is_built_right_passes(cli):
    assert passed(cli(script(*SETUP))) >= {"initialisation", "arguments"}


def test_the_old_constructor_keeps_the_numbers_that_it_is_given(cli):
    edits = "torch.empty(E)); nn.init.ones_(self.gain)", "torch.Tensor([1] * E)); assert self.gain.sum() == E"

    assert "initialisation" in passed(cli(script(*SETUP, *edits)))


@pytest.mark.parametrize("case", WRONG)
def test_a_fault_in_building_gets_one_finding_with_its_line(case, cli):
    law, verdict, line, *edits = WRONG[case]

    assert_one_finding(cli, law, verdict, line, *SETUP, *edits)


OPTIONS = """import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, default=4)
args = parser.parse_args()
def main"""
SET = "def main", OPTIONS, "(text, 4)", "(text, args.batch_size)"
SET += "Adam(model.parameters())", "Adam([{'params': model.parameters(), 'weight_decay': 0.1}])"


def test_each_setting_reaches_what_it_is_meant_for(cli):
    assert "settings" in passed(cli(script(*SET)))
    assert_one_finding(cli, "settings", "warn", "add_argument", *SET, "args.batch_size", "4")
    assert_one_finding(cli, "settings", "warn", "Adam(", *SET, "weight_decay", "weight_decay_rate")


def test_an_option_is_named_as_it_is_typed(cli):
    assert "`--batch-size`" in findings(cli(script(*SET, "args.batch_size", "4")))["settings"]["message"]


SWEEP = """
class Config:
    lr = 0.1

def train_with(config=None):
    config = config or Config()
    return config.lr

def train_anew():
    config = Config()
    return config.lr

def sweep():
    config, results = Config(), {}
    for lr in (0.1, 0.01):
        print(f"with a rate of {lr}")
        config.lr = lr
        results[lr] = train_with(config)
"""
UNREAD = {
    "it is only printed": ("        config.lr = lr\n", ""),
    "another config is read": ("= train_with(config)", "= train_anew()"),
}


def late_sweep(*edits):
    """It stands in a file that the script has not imported when its report is written."""
    script(*edits, text=SWEEP)
    Path("train.py").rename("later.py")
    return script("    main()\n", "    main()\n    if sys.argv[1:]:\n        import later\n        later.sweep()\n")


def test_a_sweep_that_hands_on_each_value_passes(cli):
    assert "settings" in passed(cli(late_sweep()))


@pytest.mark.parametrize("case", UNREAD)
def test_a_sweep_whose_values_reach_nothing_is_found(case, cli):
    [found] = findings(cli(late_sweep(*UNREAD[case]))).values()

    assert (found["law"], found["line"]) == ("settings", "for lr in (0.1, 0.01):")


def test_a_model_that_is_not_wrapped_has_no_module_to_save(cli):
    assert_one_finding(
        cli, "ending", "warn", "torch.save", "split(4)]\n", "split(4)]\n    torch.save(model.module, 'm')\n"
    )


def test_the_dropout_of_a_single_recurrent_layer_is_no_dropout(cli):
    edits = (
        "nn.Dropout(0.1)",
        "nn.Identity()",
        "        model.train()\n",
        "",
        "batch_first=True",
        "batch_first=True, dropout=0.3",
    )

    assert_one_finding(cli, "dropout", "warn", "nn.GRU(", *edits)


def test_a_model_may_give_probabilities_if_the_script_takes_their_logarithm(cli):
    softmax = "(ids)))[0])", "(ids)))[0]).softmax(-1)"

    assert "loss" in passed(cli(script(*softmax, "F.cross_entropy(logits", "F.nll_loss(logits.log()")))
    assert set(findings(cli(script(*softmax)))) == {"logits"}


ONCE = "rows[:, 1:]", "rows[:, -1]", "logits.flatten(0, 1)", "logits", "(ids)))[0])", "(ids)))[0][:, -1])"


def test_a_model_that_predicts_once_from_a_window_may_read_it_in_both_directions(cli):
    both = "batch_first=True), nn.Linear(E", "batch_first=True, bidirectional=True), nn.Linear(2 * E"

    assert "causal" in passed(cli(script(*ONCE, *both, "[0][:, -1]", "[0].mean(1)")))


def test_a_model_that_predicts_once_must_read_the_latest_token(cli):
    [found] = findings(cli(script(*ONCE, "[0][:, -1]", "[0][:, max(0, ids.size(1) - 2)]"))).values()

    assert (found["law"], found["message"]) == ("past", "the latest token does not move the prediction")


def test_a_backward_pass_that_outlasts_the_time_limit_is_waited_for(cli):
    slow = "            loss.backward()", "            logits.register_hook(lambda _: time.sleep(10)); loss.backward()"
    done = cli(script(*slow, "import sys,", "import time, sys,"), "--time-limit=7")

    assert "labels" in passed(done)


PREPARATION = """
is_watched, table = torch._C._is_torch_function_mode_enabled, torch.zeros(5000)

def encoded(n):
    table[n] = torch.tensor(n).sqrt()
    return is_watched()

for part in ("train", "val"):
    seen = [encoded(n) for n in range(5000)]; table.cuda()
    assert seen[0] and not any(seen[1000:]) and is_watched()
def main"""


def test_a_long_preparation_is_not_watched_but_what_follows_it_is(cli):
    assert "causal" in passed(cli(script("def main", PREPARATION)))


def test_a_preparation_that_needs_a_gpu_throughout_is_watched_throughout(cli):
    on_a_gpu = "def main", "ids = [torch.tensor(n, device='cuda') + 1 for n in range(5000)]\ndef main"

    assert "causal" in passed(cli(script(*on_a_gpu)))
