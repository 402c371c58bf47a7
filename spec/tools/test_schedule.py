"""When a fast run stops, and on which data it decides."""

import math
from dataclasses import replace

import pytest
import torch

from minillm import Tokenizer
from minillm.data import sums
from minillm.jobs import pairs_job, text_job
from minillm.recipes import RECIPES, Recipe
from minillm.training.schedule import Schedule, best_round

RECIPE = Recipe(batch=1, rate=1.0, cool_down=0.5, gain=0.05, patience=600)


def end_of(loss, exact=lambda step: 0, per_epoch=100, fit=1, recipe=RECIPE):
    """Where a run with these held-out curves ends; infinity if it is still going at step 5,000."""
    history = [
        {
            "step": step,
            "loss": fit * loss(step),
            "held_out": {"loss_sum": loss(step), "labels": 1, "exact_sequences": exact(step), "sequences": 100},
        }
        for step in range(100, 5001, 100)
    ]
    return Schedule(recipe, per_epoch, history).end


def test_a_run_goes_on_for_as_long_as_it_improves():
    assert end_of(lambda step: step**-0.1) == math.inf  # each doubling gains 6.7%
    assert end_of(lambda step: 1 / min(step, 1000)) == 2 * 2000


def test_a_run_that_learns_nothing_is_given_its_patience_and_a_whole_epoch():
    assert end_of(lambda step: 1) == 2 * 600
    assert end_of(lambda step: 1, per_epoch=900) == 2 * 900


def test_a_solved_task_cools_down_at_once():
    assert end_of(lambda step: 1 / step, exact=lambda step: 100 * (step >= 400)) == 2 * 400


def test_a_nearly_solved_task_cools_down_and_goes_on_if_that_was_not_enough():
    assert end_of(lambda step: 1 / step, exact=lambda step: 100 if step >= 600 else 92) == 2 * 300
    assert end_of(lambda step: 1 / step, exact=lambda step: 100 if step >= 900 else 92) == 2 * 900
    assert end_of(lambda step: 1 / step, exact=lambda step: 92) == math.inf


def test_a_recipe_may_cool_down_sooner_and_then_tries_again_at_90_percent():
    def end(exact):
        return end_of(lambda step: 1 / step, exact, recipe=replace(RECIPE, cools_at=0.6, shortest=400))

    assert end(lambda step: 100 if step >= 400 else 60) == 2 * 200
    assert end(lambda step: 100 if step >= 1400 else 90 if step >= 700 else 60) == 2 * 700


def test_a_held_out_loss_of_nan_is_no_gain():
    assert end_of(lambda step: math.nan) == 2 * 600


def test_a_run_that_knows_its_training_data_by_heart_does_not_start_again():
    assert end_of(lambda step: 1 / step, exact=lambda step: 92, fit=0.1) == 2 * 300


def test_nearly_solved_is_90_percent_and_by_heart_is_a_third_of_the_held_out_loss():
    assert end_of(lambda step: 1 / step, exact=lambda step: 90, fit=0.3) == 2 * 300
    assert end_of(lambda step: 1 / step, exact=lambda step: 89, fit=0.3) == math.inf
    assert end_of(lambda step: 3, exact=lambda step: 90, fit=1 / 3) == 2 * 700  # it goes on, until it has stalled
    assert end_of(lambda step: 1 / step, exact=lambda step: 99.5) == 2 * 300


def test_a_gain_counts_only_if_it_was_made_in_the_second_half_of_the_run():
    assert end_of(lambda step: 1 if step < 400 else 0.95) == 2 * 600  # it must be more than 5%
    assert end_of(lambda step: 0.5 if step == 300 else 1) == 2 * 600


def test_a_round_is_two_epochs_within_limits_or_a_tenth_of_the_run_so_far():
    def next_round(after, per_epoch, steps=5000):
        history = [{"step": after, "loss": 1, "held_out": {}}]
        schedule = Schedule(replace(RECIPE, round=50, steps=steps), per_epoch, history)
        return next(step for step in range(after + 1, 5001) if schedule.ends_round(step))

    assert [next_round(20, per_epoch) for per_epoch in (1, 8, 100)] == [30, 36, 70]
    assert next_round(1005, 100) == 1106
    assert next_round(20, 100, steps=25) == 25


def test_right_answers_outweigh_the_loss_only_beyond_chance():
    """With 16 right of 1,000, or 16 wrong, chance is the root of 2 * 16 + 4: six answers."""

    def best(*rounds):
        scores = ({"exact_sequences": n, "sequences": 1000, "loss_sum": loss, "labels": 1} for n, loss in rounds)
        return best_round([{"step": step, "held_out": score} for step, score in enumerate(scores)])

    assert [best((16, 1), (right, 2)) for right in (22, 23)] == [0, 1]
    assert [best((984, 2), (right, 1)) for right in (977, 978)] == [0, 1]
    assert [best((14, 1), (20, 2)), best((10, 1), (15, 2)), best((16, 1), (16, 1))] == [1, 1, 0]
    assert best((10, 1.0), (300, 2.0)) == 1  # sure of itself where it is wrong, but far more often right
    assert best((1000, 0.02), (999, 0.01), (1000, 0.03)) == 1


def test_the_rate_warms_up_falls_slowly_and_cools_to_nothing():
    schedule = Schedule(replace(RECIPE, steps=2400), 100, [])
    scales = [schedule.scale(step) for step in (0, 9, 299, 1199, 2400)]
    assert scales == pytest.approx([0.1, 1, 1, 0.5, 0])


def test_the_tutorials_rate_is_constant():
    schedule = Schedule(RECIPES["tutorial"]["lm"], 112, [])
    assert (schedule.end, schedule.scale(0), schedule.scale(559)) == (560, 1, 1)


def test_the_pairs_that_steer_a_run_are_neither_trained_on_nor_reported():
    job = pairs_job(sums(300), None, RECIPES["fast"]["seq2seq"], seed=0)
    parts = [part.chosen.tolist() for part in (job.data, job.held_out, job.validation)]
    assert all(parts)
    assert sorted(sum(parts, [])) == list(range(300))


def test_the_text_that_steers_a_run_is_neither_trained_on_nor_reported():
    text = "".join(chr(0x4E00 + n) for n in range(1000))
    job = text_job(text, None, Tokenizer(text, specials=False), RECIPES["fast"]["lm"], seed=0)
    parts = [part.ids for part in (job.data, job.held_out, job.validation)]
    assert all(map(len, parts))
    assert torch.cat(parts).sort().values.tolist() == list(range(1000))
