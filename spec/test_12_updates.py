"""Updates: from a gradient to new weights, on one process or on several."""

from copy import deepcopy
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from hypothesis import example, given
from hypothesis import strategies as st

from minillm import LMConfig, Seq2SeqConfig
from minillm.data import Rows, Windows
from minillm.metrics import Score
from minillm.optimizer import Optimizer
from minillm.processes import added
from minillm.recipes import Recipe
from minillm.training import backpropagate, evaluate, train

from .expect import assert_close, assert_differs, assert_equal
from .ledger import claim
from .observe import gradients_of, weights_of, whole
from .strategies import random_ids, scrambled, sizes

TINY = LMConfig(vocab_size=7, width=8, heads=2, layers=1, context=5)


@claim("train.adam")
def test_adam_steps_by_the_mean_gradient_over_its_root_mean_square(device):
    """So every weight moves by about the rate, whatever its gradient's size. Both means are bias-corrected."""
    model = scrambled(TINY, device)
    optimizer = Optimizer(model, Recipe(batch=1, rate=0.1, betas=(0.8, 0.9)), {})
    should_be, mean, square = weights_of(model), 0, 0

    for step, size in enumerate([1e-8, 1, 2], start=1):
        for weight in model.parameters():
            weight.grad = size * torch.randn_like(weight)
        mean, square = 0.8 * mean + 0.2 * gradients_of(model), 0.9 * square + 0.1 * gradients_of(model) ** 2
        should_be -= 0.5 * 0.1 * (mean / (1 - 0.8**step)) / ((square / (1 - 0.9**step)).sqrt() + 1e-8)
        optimizer.step(step - 1, scale=0.5)

        assert_close(weights_of(model), should_be)


def evened_out(matrix):
    """Muon's iteration, applied to the singular values themselves."""
    left, values, right = torch.linalg.svd(matrix / matrix.norm(), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return left * values @ right


@claim("train.muon")
@given(name=st.sampled_from(["attention.query", "feed_forward.expand", "feed_forward.output"]))
def test_muon_steps_along_the_momentum_with_its_singular_values_evened_out(name, device):
    """A few directions dominate a matrix's gradient. Giving the rest an equal step is why the fast recipes are fast."""
    model = scrambled(TINY, device)
    optimizer = Optimizer(model, Recipe(batch=1, rate=0.1, muon_rate=0.2, momentum=0.9, decay=0.3), {})
    matrix = model.blocks[0].get_submodule(name).weight
    should_be, mean = matrix.detach().clone(), 0
    rate, tall = 0.5 * 0.2, max(1, matrix.size(0) / matrix.size(1))

    for step in range(2):
        for weight in model.parameters():
            weight.grad = 0.01 * torch.randn_like(weight)
        mean = 0.9 * mean + 0.1 * matrix.grad
        should_be = (1 - rate * 0.3) * should_be - rate * tall**0.5 * evened_out(0.9 * mean + 0.1 * matrix.grad)
        optimizer.step(step, scale=0.5)

        assert_close(matrix, should_be)


@claim("train.muon-hidden-only")
def test_tables_the_output_layer_and_vectors_are_left_to_adam(device):
    """A table's rows are separate tokens, not directions of one map. Adam's rate is 0 here, so only Muon moves."""
    model = scrambled(Seq2SeqConfig(width=3, hidden=4), device)
    before = deepcopy(model)
    for weight in model.parameters():
        weight.grad = torch.randn_like(weight)

    Optimizer(model, Recipe(batch=1, rate=0.0, muon_rate=0.1), {}).step(0, scale=1.0)

    moved = [name for name, weight in model.named_parameters() if not weight.equal(before.get_parameter(name))]
    assert moved == [f"{part}.gru.weight_{kind}_l0" for part in ("encoder", "decoder") for kind in ("ih", "hh")]


@claim("train.bfloat16")
def test_bfloat16_products_give_nearly_the_same_gradient_and_leave_the_weights_in_float32():
    """Three digits are enough for a direction. They are not enough for a weight, which would lose each small step."""
    model = scrambled(TINY, "cpu")
    batch = whole(Rows(random_ids(model, 7, 5)))
    loss, gradient = backpropagate(model, batch), gradients_of(model)

    assert_close(backpropagate(model, batch, bfloat16=True), loss, within=0.02)
    assert_close(gradients_of(model), gradient, within=0.03)
    assert_differs(gradients_of(model), gradient)
    assert gradients_of(model).dtype == weights_of(model).dtype == torch.float32


@claim("train.step")
@given(bfloat16=st.booleans())
def test_a_training_step_is_a_gradient_and_an_update_at_the_scheduled_rate_and_precision(bfloat16, monkeypatch):
    """The rate warms up over ten steps, because the optimizer's first means rest on very few gradients."""
    monkeypatch.setattr("minillm.training._has_bfloat16", lambda: True)  # emulated will do here
    recipe = Recipe(batch=1, rate=0.1, muon_rate=0.1, cool_down=0.5, steps=2, bfloat16=bfloat16)
    model = scrambled(replace(TINY, dropout=0), "cpu")
    by_hand, one_row = deepcopy(model), Rows(random_ids(model, 1, 5))

    train(model, one_row, one_row, recipe)

    optimizer = Optimizer(by_hand, recipe, {}, torch.bfloat16 if bfloat16 else torch.float32)
    for step, scale in enumerate([0.1, 0.2]):
        backpropagate(by_hand, whole(one_row), bfloat16=bfloat16)
        optimizer.step(step, scale)
    assert_equal(weights_of(model), weights_of(by_hand))


def on_each_process(processes, work):
    """Plays each process in turn. Nothing is exchanged, so each result is that process's own share."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "is_initialized", lambda: True)
        patch.setattr(dist, "get_world_size", lambda: processes)
        patch.setattr(dist, "get_backend_config", lambda: "cpu:gloo")
        patch.setattr(dist, "all_reduce", lambda own: None)
        for rank in range(processes):
            patch.setattr(dist, "get_rank", lambda rank=rank: rank)
            yield work()


@claim("train.any-division")
@given(tokens=st.integers(2, 18), processes=st.integers(2, 4))
@example(tokens=7, processes=2).via("five labels on one process and one on the other")
@example(tokens=2, processes=3).via("processes with no row at all")
def test_the_gradient_does_not_depend_on_how_a_batch_is_divided_among_processes(tokens, processes, device):
    """Each share is divided by the whole batch's count of labels. A mean of means would favour the short shares."""
    model = scrambled(TINY, device)
    batch = whole(Windows(torch.randint(7, (tokens,)), 5))
    loss, gradient = backpropagate(model, batch), gradients_of(model)

    shares = on_each_process(processes, lambda: (backpropagate(model, batch), gradients_of(model)))
    losses, gradients = zip(*shares, strict=True)

    assert_close(sum(losses), loss)
    assert_close(sum(gradients), gradient)


@claim("val.any-division")
@given(batch=sizes, processes=st.integers(2, 4))
@example(batch=3, processes=2).via("three batches for two processes")
def test_processes_share_a_validation_without_repeating_an_example(batch, processes, device):
    """torch's DistributedSampler repeats examples to even out the shares, and so counts them twice."""
    model = scrambled(TINY, device)
    held_out = Rows(random_ids(model, 7, 5))

    score = sum(on_each_process(processes, lambda: evaluate(model, held_out, batch)), Score())

    assert score.sequences == len(held_out)
    assert_close(score.loss, evaluate(model, held_out).loss)


@claim("val.exact-counts")
def test_counts_are_added_across_processes_without_rounding(monkeypatch):
    """Processes exchange tensors, and float32 cannot count beyond 16,777,216: a text of 17 MB."""
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "get_backend_config", lambda: "cpu:gloo")
    monkeypatch.setattr(dist, "all_reduce", lambda totals: totals.add_(2))  # the other process counted 2

    assert added(0.5, 2**24 + 1) == [2.5, 2**24 + 3]
