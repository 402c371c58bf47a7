"""Experiments: claims that only training can test. Run them with `pytest spec -m slow`.

The tutorials give no seeds, and the peek tutorial no data, so these assert trends and ranges on generated data.
"""

import math
from dataclasses import replace
from itertools import pairwise

import pytest

from minillm import LMConfig, Tokenizer, answer
from minillm.data import Rows, random_tokens, sums
from minillm.jobs import noise_job, pairs_job
from minillm.jobs.ablation import ablation, by_length
from minillm.metrics import Score
from minillm.recipes import RECIPES
from minillm.training import evaluate, train

from ..support.expect import assert_close
from ..support.ledger import claim
from ..support.strategies import fresh

pytestmark = pytest.mark.slow
FIVE_EXAMPLES = {"829+33": "862", "58+136": "194", "22+593": "615", "243+269": "512", "1+1": "2"}


@pytest.fixture(scope="module")
def five_epochs(device):
    """The decoder tutorial's run, with its initialisation and its filler label, and fresh noise held out."""
    recipe = RECIPES["tutorial"]["lm"]
    job = noise_job(recipe, seed=0)
    return train(job.model.to(device), job.data, job.held_out, recipe)


def trained_adder(pairs, device, steps=0):
    """The peek tutorial's run on nine tenths of `pairs`, and its score on the rest."""
    recipe = replace(RECIPES["tutorial"]["seq2seq"], steps=steps)
    job = pairs_job(pairs, None, recipe, seed=0)
    train(job.model.to(device), job.data, job.held_out, recipe)
    return job.model, evaluate(job.model, job.validation)


@pytest.fixture(scope="module")
def twelve_epochs(device):
    return trained_adder(sums(50_000), device)


@claim("train.loss-falls")
def test_the_loss_falls_in_each_of_five_epochs_from_about_11_to_about_7(five_epochs):
    """It looks like learning. The next test shows what was learned."""
    losses = [row["loss"] for row in five_epochs]

    assert all(later < earlier for earlier, later in pairwise(losses)), f"saw {losses}, should fall"
    assert_close(losses, [11.0605, 8.6743, 7.7679, 7.2881, 6.9872], within=0.03)


@claim("train.nothing-to-learn")
def test_on_random_tokens_the_falling_loss_only_undoes_a_bad_start(five_epochs, device):
    """Noise cannot be predicted, so 21 labels of 22 cost at least ln V. A good start does as well with no training."""
    blind_guess = math.log(1000)
    untrained = evaluate(fresh(LMConfig(), device), Rows(random_tokens(1000, 22, 1000, seed=1), filler=0))

    assert min(Score(**row["held_out"]).loss for row in five_epochs) > 21 / 22 * blind_guess
    assert five_epochs[-1]["loss"] > untrained.loss - 0.1


@claim("result.reproducible")
def test_twelve_epochs_get_about_92_percent_of_unseen_sums_right(twelve_epochs):
    """The tutorial's own last three epochs range over one and a half points, so the margin is a few."""
    _, score = twelve_epochs

    assert 0.88 < score.exact_match <= score.sequence_accuracy < 0.98


@claim("result.five-examples")
def test_the_five_examples_are_true_sums_and_the_trained_adder_gets_most_of_them(twelve_epochs):
    """Five out of five is not 100%: a model that is right 92% of the time manages it in two tries of three."""
    model, _ = twelve_epochs

    written = answer(model, Tokenizer(), list(FIVE_EXAMPLES))

    assert all(sum(map(int, question.split("+"))) == int(total) for question, total in FIVE_EXAMPLES.items())
    assert sum(ours == right for ours, right in zip(written, FIVE_EXAMPLES.values(), strict=True)) >= 3


@claim("result.reversal-helps", "result.peek-helps")
def test_at_one_budget_reversal_beats_plain_and_peeking_beats_reversal(device):
    """Both shorten the way from a digit of the question to the digit of the answer that needs it."""
    scores = dict(ablation("tutorial", sums(50_000), None, steps=4500, device=device))

    plain, backwards, peek = (scores[variant].score.exact_match for variant in ("plain", "reversed", "peek"))
    assert backwards > plain + 0.02
    assert peek > backwards + 0.2


@claim("result.long-inputs-degrade")
def test_at_one_budget_accuracy_falls_as_the_operands_grow(device):
    """More digits must pass through a summary of one size, and more must be right."""
    two, three, five = (trained_adder(sums(5000, digits), device, steps=1500)[1].exact_match for digits in (2, 3, 5))

    assert two > three + 0.02
    assert three > five + 0.02


@pytest.fixture(scope="module", params=[0, 1, 2], ids="seed {}".format)
def ten_digits(request, device):
    """The three GRUs and the transformer, after 1,000 steps of 128 sums."""
    return dict(by_length(10, seed=request.param, device=device))


@claim("result.transformer-solves")
def test_at_one_budget_a_transformer_learns_ten_digit_sums_and_no_gru_does(ten_digits):
    """It reads each pair of digits where they stand, so nothing has to pass through a summary."""
    assert ten_digits["transformer"].unseen >= 0.995
    assert max(ten_digits[variant].unseen for variant in ("plain", "reversed", "peek")) < 0.5


@claim("result.transformer-at-the-root")
def test_a_transformer_fails_on_an_operand_one_digit_longer_than_any_that_it_saw(ten_digits):
    """It has learnt where the digits stand for each length that it met, and no rule for every length."""
    assert ten_digits["transformer"].longer < 0.2 < ten_digits["transformer"].unseen
