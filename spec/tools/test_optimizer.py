"""The fast recipe's updates: Muon, bfloat16 and the scheduled rate."""

from copy import deepcopy
from dataclasses import replace

import torch
from hypothesis import strategies as st

from minillm import LMConfig, Seq2SeqConfig
from minillm.data import Rows
from minillm.recipes import Recipe
from minillm.training import backpropagate, train
from minillm.training.optimizer import Optimizer

from ..support.drawing import given
from ..support.expect import assert_close, assert_differs, assert_equal
from ..support.ledger import claim
from ..support.observe import gradients_of, weights_of, whole
from ..support.strategies import random_ids, scrambled

TINY = LMConfig(vocab_size=7, width=8, heads=2, layers=1, context=5)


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
    monkeypatch.setattr("minillm.training.loop.has_bfloat16", lambda device: True)  # emulated will do here
    recipe = Recipe(batch=1, rate=0.1, muon_rate=0.1, cool_down=0.5, steps=2, bfloat16=bfloat16)
    model = scrambled(replace(TINY, dropout=0), "cpu")
    by_hand, one_row = deepcopy(model), Rows(random_ids(model, 1, 5))

    train(model, one_row, one_row, recipe)

    optimizer = Optimizer(by_hand, recipe, {}, torch.bfloat16 if bfloat16 else torch.float32)
    for step, scale in enumerate([0.1, 0.2]):
        backpropagate(by_hand, whole(one_row), bfloat16=bfloat16)
        optimizer.step(step, scale)
    assert_equal(weights_of(model), weights_of(by_hand))
