"""What a run reports is a measure of new data, however the file repeats itself, is spaced, or strays in length."""

import random
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from minillm import InputError, LMConfig, Seq2SeqConfig, Tokenizer, answer, generate
from minillm.data import sums
from minillm.jobs import pairs_job, text_job
from minillm.recipes import RECIPES
from minillm.training import backpropagate, evaluate, train

from ..support.expect import assert_close
from ..support.observe import gradients_of, inputs_of
from ..support.strategies import fresh
from .commands import WRITER

LETTERS = "abcdefghijklmnopqrstuvwxyz"
SMALL = replace(RECIPES["fast"]["seq2seq"], model={"width": 8, "hidden": 8}, steps=2)


def noise(length, seed=0):
    return "".join(random.Random(seed).choices(LETTERS, k=length))


def shuffled_lines(copies):
    lines = [noise(60, seed) for seed in range(300)] * copies
    return "".join(random.Random(0).sample(lines, len(lines)))


TEXTS = {
    "twice": noise(8001) * 2,
    "thirty times": noise(8001) * 30,
    "one chapter again": noise(30_000) + noise(30_000)[5003:9000],
    "each line three times": shuffled_lines(3),
}


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("text", TEXTS)
def test_no_held_out_phrase_is_also_trained_on(text, recipe):
    tokenizer = Tokenizer(LETTERS, specials=False)

    job = text_job(TEXTS[text], None, tokenizer, RECIPES[recipe]["lm"], seed=0)

    trained, *scored = (tokenizer.decode(part.ids) for part in (job.data, job.held_out, job.validation))
    phrases = {trained[start : start + 40] for start in range(len(trained))}
    assert not job.repeats and len(trained) > 0.4 * len(TEXTS[text])
    for part in scored:
        assert len(part) > 50 and not any(part[start : start + 40] in phrases for start in range(len(part) - 40))


def test_a_text_that_is_nothing_but_repeats_trains_and_says_what_its_score_means(cli):
    assert "measures memory" in cli(f"{WRITER} --json").json["warning"]


def test_a_run_on_noise_stops_and_says_that_it_has_learnt_nothing(cli):
    Path("noise.txt").write_text(noise(20_000), encoding="utf-8")

    done = cli("train lm noise.txt --width 8 --hidden 8 --layers 1 --context 8 --batch 128")

    assert "The model has learnt nothing" in done.out


def test_a_run_that_only_memorises_says_so_and_keeps_its_best_weights(cli):
    lines = (f"{noise(4, seed)}={noise(2, -seed)}\n" for seed in range(1, 60))
    Path("noise.txt").write_text("".join(lines), encoding="utf-8")

    done = cli("train seq2seq noise.txt --width 16 --hidden 32 --steps 60 --json").json

    assert "only memorised" in done["warning"]
    assert done["kept_step"] < done["steps"]


def test_a_run_that_has_learnt_gets_no_warning(cli):
    words = random.Random(0).choices([noise(6, seed) + " " for seed in range(20)], k=2000)
    Path("words.txt").write_text("".join(words), encoding="utf-8")

    assert cli("train lm words.txt --width 16 --layers 1 --context 8 --steps 40 --json").json["warning"] is None


@pytest.mark.parametrize("written", ["{} + {}", "{}+{}", "what is {} + {} ="])
def test_a_sum_is_the_same_question_however_it_is_spaced(written):
    job = pairs_job([(written.format(*q.split("+")), f"is {a}") for q, a in sums(50)], None, SMALL, seed=0)
    seen, start = inputs_of(job.model.encoder), "what is " if "what" in written else ""

    answer(job.model, job.tokenizer, [start + typed for typed in ("12+8", "12 + 8", "12  +8 = ")])

    assert len(seen[0].unique(dim=0)) == 1


@pytest.mark.parametrize("pairs", [[("- 3 4", "1"), ("-3 4", "2")], [("1 + 2", "2 + 1"), ("1+3", "3+1")]])
def test_spaces_that_carry_a_meaning_are_kept(pairs):
    assert pairs_job(pairs, pairs, RECIPES["tutorial"]["seq2seq"], seed=0).model.config.spaces_matter


def test_a_long_line_costs_only_itself(device):
    pairs = [*sums(99), ("1" * 150 + "+1", "1" * 149 + "2")]
    job = pairs_job(pairs, pairs, replace(SMALL, epochs=1), seed=0)
    model, rows = job.model.to(device), torch.arange(100)
    asked, written = inputs_of(model.encoder), inputs_of(model.decoder)

    loss, together = backpropagate(model, *job.data.parts(rows)), gradients_of(model)

    assert [ids.shape for ids in asked + written] == [(99, 7), (1, 152), (99, 5), (1, 150)]
    assert_close(loss, evaluate(model, job.data, batch=1).loss)
    assert together.any()
    questions = [pairs[0][0], pairs[-1][0], pairs[1][0]]
    assert answer(model, job.tokenizer, questions) == [answer(model, job.tokenizer, each)[0] for each in questions]


def test_a_frozen_weight_stays_and_the_rest_train(device):
    job = pairs_job(sums(50), None, SMALL, seed=0)
    model = job.model.to(device)
    model.encoder.embedding.requires_grad_(False)
    before = {name: weight.clone() for name, weight in model.named_parameters()}

    train(model, job.data, job.held_out, SMALL)

    assert [name for name, weight in model.named_parameters() if weight.equal(before[name])] == [
        "encoder.embedding.weight"
    ]
    with pytest.raises(InputError, match="every weight is frozen"):
        train(model.requires_grad_(False), job.data, job.held_out, SMALL)


def test_the_wrong_kind_of_model_gets_one_clear_line():
    with pytest.raises(InputError, match="use generate"):
        answer(fresh(LMConfig(), "cpu"), Tokenizer(), "1+1")
    with pytest.raises(InputError, match="own tokenizer"):
        answer(fresh(Seq2SeqConfig(), "cpu"), None, "1+1")
    with pytest.raises(InputError, match="language model"):
        generate(torch.nn.Linear(1, 1), torch.tensor([[1]]), 1)
