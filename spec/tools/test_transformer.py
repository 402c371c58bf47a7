"""`--arch`: the language model on a file of pairs, and the GRU without peeking."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

import minillm
from minillm.data import longer_sums, sums
from minillm.jobs import pairs_job
from minillm.metrics import IGNORE
from minillm.recipes import RECIPES
from minillm.training import evaluate, train

from .commands import TRANSFORMER

RECIPE = RECIPES["fast"]["transformer"]


def test_a_row_is_the_question_and_the_answer_backwards_with_a_loss_only_on_the_answer():
    pairs = [("12+9", "21"), ("3+4", "7")]
    job = pairs_job(pairs, pairs, RECIPE, seed=0)

    ids, labels = job.validation.batch(torch.arange(2))

    texts = [job.tokenizer.decode(row, keep_specials=True) for row in ids]
    taught = [[None if id == IGNORE else job.tokenizer.tokens[id] for id in row] for row in labels.tolist()]
    assert type(job.model) is minillm.DecoderLM
    assert texts == ["<|bos|>9+21<|eos|>12", "<|bos|>4+3<|eos|>7<|pad|><|pad|>"]
    assert taught == [[*[None] * 5, "1", "2", "<|pad|>"], [*[None] * 4, "7", "<|pad|>", None, None]]


def by_plain_generation(model, tokenizer, question):
    prompt = [tokenizer.bos_id, *tokenizer.encode(question[::-1]), tokenizer.eos_id]
    ids = minillm.generate(model, torch.tensor([prompt]), model.config.target_length + 1)
    return tokenizer.decode(ids[0, len(prompt) :])[::-1]


def test_answers_and_exact_match_are_those_of_greedy_generation_one_question_at_a_time(device):
    pairs, recipe = sums(600, digits=2), replace(RECIPE, steps=120)
    job = pairs_job(pairs, pairs[:60], recipe, seed=0)
    train(job.model.to(device), job.data, job.held_out, recipe)
    questions, totals = zip(*pairs[:60], strict=True)

    should_be = [by_plain_generation(job.model, job.tokenizer, question) for question in questions]

    right = sum(map(str.__eq__, should_be, totals, strict=True))
    assert 0 < right < 60
    assert minillm.answer(job.model, job.tokenizer, questions) == should_be
    assert evaluate(job.model, job.validation).exact_sequences == right


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_command_takes_a_transformer(recipe, cli):
    trained = cli(f"{TRANSFORMER} --recipe {recipe} --val sums.txt --json").json

    scored = cli("eval seq2seq.pt sums.txt --json").json

    assert scored == pytest.approx({name: trained[name] for name in scored})
    assert cli("generate seq2seq.pt 1+1 12+34").out.count("\n") == 2
    assert "H=2" in cli("trace seq2seq.pt --prompt 12+34").out
    assert "H=2" in cli("trace seq2seq.pt").out
    cli("generate seq2seq.pt 123+456").assert_refused("at most 5 fit")


def test_a_transformer_keeps_its_layout_through_save_and_load(cli):
    cli(TRANSFORMER)
    model, tokenizer = minillm.load("seq2seq.pt")

    minillm.save("again.pt", model, tokenizer)

    assert minillm.load("again.pt")[0].config == model.config
    assert minillm.answer(*minillm.load("again.pt"), "1 + 1 =") == minillm.answer(model, tokenizer, "1+1")


@pytest.mark.parametrize("arch, peeks", [("", True), ("--arch peek", True), ("--arch plain", False)])
def test_arch_chooses_the_decoder_and_a_run_resumes_only_with_its_own(arch, peeks, cli):
    command = "train seq2seq sums.txt --hidden 8"
    cli(f"{command} {arch} --steps 1")

    assert minillm.load("seq2seq.pt")[0].decoder.peek == peeks
    assert cli(f"{command} --resume --steps 2 --arch {'peek' if peeks else 'plain'}").status == 0
    cli(f"{command} --resume --steps 3 --arch {'plain' if peeks else 'peek'}").assert_refused("not started with --arch")


def test_a_transformer_resumes_without_being_named_again(cli):
    cli(TRANSFORMER)

    assert cli("train seq2seq sums.txt --resume --steps 5 --heads 2 --json").json["steps"] == 5


@pytest.mark.parametrize(
    "command, cause",
    [
        ("train lm text.txt --arch transformer", "--arch is for a file of pairs"),
        ("train seq2seq sums.txt --heads 2", "or for --arch transformer"),
        (f"{TRANSFORMER} --context 9", "--context is for a language model"),
        ("ablate sums.txt --digits 3", "takes no file"),
        ("ablate --digits 3 1", "from 2 to 100, not 1"),
        ("ablate --digits 3 101", "from 2 to 100, not 101"),
    ],
)
def test_options_that_do_not_go_together_are_refused(command, cause, cli):
    cli(command).assert_refused(cause)


def test_longer_sums_have_one_longer_operand_and_still_fit():
    for question, total in longer_sums(300, 3):
        a, b = question.split("+")
        assert (max(len(a), len(b)), int(a) + int(b)) == (4, int(total))
        assert len(question) <= 7 and len(total) == 4


def test_the_ablation_by_length_has_a_row_a_model_and_a_column_a_length(cli):
    pytest.importorskip("matplotlib")

    lines = cli("ablate --digits 2 --steps 1 --plot lengths.png").out.splitlines()

    assert "1 steps of 128 sums" in lines[0] and lines[3].split() == ["model", "2", "digits"]
    assert [line.split()[0] for line in lines[5:]] == ["plain", "reversed", "peek", "transformer"]
    assert Path("lengths.png").read_bytes().startswith(b"\x89PNG")
