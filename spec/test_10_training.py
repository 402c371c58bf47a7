"""Training: one loop for both models."""

import math
from copy import deepcopy
from dataclasses import replace
from itertools import islice

import torch
from hypothesis import example, settings
from hypothesis import strategies as st

from minillm import LMConfig, Seq2SeqConfig, Tokenizer, answer
from minillm.data import Pairs, Rows, Windows, random_tokens, sums
from minillm.metrics import IGNORE, Score
from minillm.recipes import Recipe
from minillm.training import Progress, backpropagate, train, training_steps
from minillm.training.optimizer import Optimizer

from . import parts
from .support.drawing import given
from .support.expect import assert_close, assert_differs, assert_equal, refused
from .support.ledger import claim
from .support.observe import gradients_of, inputs_of, weights_of, whole
from .support.strategies import fresh, lm_configs, random_ids, random_inputs, scrambled, seq2seq_configs, sizes
from .test_08_scores import losses_by_hand

TINY = LMConfig(vocab_size=7, width=8, heads=2, layers=1, context=5)
DATA, HELD_OUT = (Rows(random_tokens(7, 5, 7, seed)) for seed in (0, 1))
TWO_EPOCHS = Recipe(batch=3, rate=0.01, epochs=2)  # three steps an epoch


@claim("train.fresh-gradients")
def test_no_gradient_is_left_over_from_one_step_to_the_next(device):
    """torch adds new gradients to old ones, so they must be cleared somewhere between one update and the next."""
    model = scrambled(replace(TINY, dropout=0), device).train()
    untouched, batch = deepcopy(model), random_ids(model, 2, 3).chunk(2)
    parts.train_step(model, optimizer := torch.optim.SGD(model.parameters(), lr=0), *batch)
    model.load_state_dict(untouched.state_dict())
    optimizer.param_groups[0]["lr"] = 0.1

    parts.train_step(model, optimizer, *batch)
    parts.train_step(untouched, torch.optim.SGD(untouched.parameters(), lr=0.1), *batch)

    is_same = weights_of(model).allclose(weights_of(untouched), atol=1e-5, equal_nan=True)
    assert is_same, "saw an update that depends on the step before, as one without `zero_grad` does; should be fresh"


@claim("train.gradient")
@given(B=sizes, T=st.integers(2, 5), ignored=st.sampled_from([0, 0.4]))
def test_a_step_follows_the_gradient_of_the_mean_loss_and_returns_that_loss(B, T, ignored, device):
    """The backward pass finds the gradient, and the optimizer that is given moves the weights against it, once."""
    model = scrambled(replace(TINY, dropout=0), device).train()
    twin, optimizer = deepcopy(model), torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    velocities = [0] * len(list(twin.parameters()))

    for step in (1, 2, 3):
        ids, labels = random_ids(model, B, T), random_ids(model, B, T)
        labels[:, 1:].masked_fill_((torch.rand(B, T - 1) < ignored).to(device), IGNORE)
        loss = losses_by_hand(twin(ids), labels).mean()
        gradients = torch.autograd.grad(loss, list(twin.parameters()))
        velocities = [0.5 * old + new for old, new in zip(velocities, gradients, strict=True)]
        for weight, velocity in zip(twin.parameters(), velocities, strict=True):
            weight.detach().sub_(0.1 * velocity)

        assert_close(parts.train_step(model, optimizer, ids, labels), loss, of=f"the loss of step {step}")
        assert_close(weights_of(model), weights_of(twin), of=f"the weights after step {step}")


@claim("train.step-keeps-mode")
def test_a_step_leaves_dropout_on(device):
    """In evaluation mode the model trains all the same, and learns its examples by heart sooner."""
    model, modes = scrambled(TINY, device).train(), []
    model.register_forward_hook(lambda *_: modes.append(model.training))

    parts.train_step(model, torch.optim.SGD(model.parameters(), lr=0.1), *random_ids(model, 2, 3).chunk(2))

    assert all(modes) and model.training, "saw the model in evaluation mode, should be in training mode"


@claim("train.either-model")
@given(config=lm_configs(dropout=0) | seq2seq_configs(), B=sizes)
@example(config=replace(TINY, dropout=0), B=1).via("a single label")
def test_the_same_backward_pass_serves_both_models_and_a_batch_without_labels(config, B, device):
    """It clears what an earlier pass has left, and a mean over no labels is 0 here, not NaN."""
    model = scrambled(config, device).train()
    inputs, labels = random_inputs(model, B, 2), random_ids(model, B, 2)
    labels[0, 0] = IGNORE
    loss = losses_by_hand(model(*inputs), labels).mean()
    loss.backward()
    should_be = gradients_of(model)

    assert_close(backpropagate(model, (*inputs, labels)), loss)
    assert_close(gradients_of(model), should_be)
    assert backpropagate(model, (*inputs, torch.full_like(labels, IGNORE))) == 0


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


@claim("module.loaders", "data.shuffled")
def test_each_epoch_meets_every_example_once_in_a_new_order_and_validation_in_file_order(device):
    """Shuffling keeps neighbours in the file from pulling the same way step after step. Validation needs none."""
    model, numbered = fresh(TINY, device), Rows(torch.arange(7)[:, None].expand(7, 2))
    seen = inputs_of(model)

    train(model, numbered, numbered, TWO_EPOCHS)

    assert [len(ids) for ids in seen] == [3, 3, 1, 7] * 2
    first, validation, second, _ = torch.cat(seen)[:, 0].view(4, 7).tolist()
    assert sorted(first) == sorted(second) == validation == list(range(7))
    assert first != second


@claim("train.fresh-chance")
def test_the_seed_chooses_the_order_and_each_epoch_has_new_windows_and_new_dropout(device):
    """A run that is reseeded carelessly drops the same features at every step, and that is no dropout at all."""

    def inputs_seen(examples, seed, part):
        model = fresh(TINY, device)
        seen = inputs_of(model.get_submodule(part))
        train(model, examples, HELD_OUT, Recipe(batch=7, rate=0.0, epochs=2), seed)
        return seen[0], seen[2]  # the two training steps; between them is a validation

    assert_differs(inputs_seen(DATA, 1, "token_embedding")[0], inputs_seen(DATA, 2, "token_embedding")[0])
    assert_differs(*inputs_seen(Windows(torch.arange(6), 5), 0, "token_embedding"))
    assert_differs(*inputs_seen(Rows(DATA.ids[:1]), 0, "head"))


def mean_loss(model, examples):
    ids, labels = whole(examples)
    return losses_by_hand(model.eval()(ids.to(model.head.weight.device)), labels).mean().item()


@claim("history.per-epoch")
def test_each_epoch_adds_a_row_with_its_mean_loss_and_the_held_out_score(device):
    """At a rate of 0 nothing changes, so every row can be worked out beforehand."""
    model, six = scrambled(replace(TINY, dropout=0), device), Rows(DATA.ids[:6])

    history = train(model, six, HELD_OUT, replace(TWO_EPOCHS, rate=0.0))

    assert [(row["step"], row["epoch"]) for row in history] == [(2, 1), (4, 2)]
    assert_close([row["loss"] for row in history], [mean_loss(model, six)] * 2)
    assert_close([Score(**row["held_out"]).loss for row in history], [mean_loss(model, HELD_OUT)] * 2)


@claim("train.mode")
def test_dropout_is_on_at_every_training_step_and_off_in_every_validation(device):
    """A validation that leaves the model in evaluation mode switches dropout off for the rest of the run."""
    model, modes = fresh(TINY, device).eval(), []
    model.register_forward_hook(lambda *_: modes.append(model.blocks[0].dropout.training))

    train(model, DATA, HELD_OUT, TWO_EPOCHS)

    assert modes == [True, True, True, False] * 2


@claim("train.resume")
@settings(max_examples=6)
@given(pause=st.integers(1, 5))
@example(pause=3).via("the end of an epoch")
@example(pause=2)
def test_a_run_resumed_at_any_step_ends_with_the_weights_of_an_unbroken_one(pause):
    """Weights are not enough: the optimizer's memory, the place in the data and the dropout noise must carry on too.

    On the CPU, as CUDA does not repeat its sums bit for bit.
    """
    unbroken, broken, reseeded = (deepcopy(model) for model in [fresh(TINY, "cpu")] * 3)
    history = train(unbroken, DATA, HELD_OUT, TWO_EPOCHS, seed=5)
    train(reseeded, DATA, HELD_OUT, TWO_EPOCHS, seed=6)

    progress = Progress(seed=5)
    list(islice(training_steps(broken, DATA, HELD_OUT, TWO_EPOCHS, progress), pause))
    broken, progress = deepcopy((broken, progress))  # all that a checkpoint holds
    torch.rand(1)  # another process has other random numbers
    list(training_steps(broken, DATA, HELD_OUT, TWO_EPOCHS, progress))

    assert_equal(weights_of(broken), weights_of(unbroken))
    assert progress.history == history
    assert_differs(weights_of(reseeded), weights_of(unbroken))


@claim("train.keep-best")
def test_a_run_can_end_with_the_weights_that_did_best_on_held_out_data(device):
    """On little data a model soon learns its examples by heart, and gets worse at all others."""
    model = fresh(TINY, device)

    history = train(model, DATA, HELD_OUT, Recipe(batch=3, rate=0.05, epochs=6, keep_best=True))

    losses = [Score(**row["held_out"]).loss for row in history]
    assert_close(mean_loss(model, HELD_OUT), min(losses))
    assert min(losses) < losses[-1]


@claim("train.stops-itself")
def test_a_run_with_no_budget_ends_when_it_stops_improving_and_stays_ended(device):
    """A step count tuned for one task is wrong for the next. At a rate of 0, nothing ever improves."""
    model, recipe, progress = fresh(TINY, device), Recipe(batch=7, rate=0.0, cool_down=0.2), Progress()

    steps = len(list(islice(training_steps(model, DATA, HELD_OUT, recipe, progress), 100)))

    assert steps < 100
    assert list(islice(training_steps(model, DATA, HELD_OUT, recipe, progress), 1)) == []


@claim("train.nan-stops")
def test_a_loss_that_is_not_a_number_stops_the_run_before_it_reaches_the_weights(device):
    """One step along a NaN gradient would turn every weight into NaN."""
    model = fresh(TINY, device)
    model.head.bias.detach()[0] = math.nan

    with refused("training stopped: the loss became nan at step 1"):
        train(model, DATA, HELD_OUT, TWO_EPOCHS)
    assert model.head.weight.isfinite().all()


@claim("train.learns")
def test_a_small_adder_learns_a_dozen_sums_by_heart(device):
    """Data, loss, optimizer and decoding must all agree for this. A model that cannot overfit has a bug."""
    pairs, tokenizer = sums(12, digits=2), Tokenizer()
    model = fresh(Seq2SeqConfig(width=16, hidden=24), device)
    examples = Pairs(pairs, tokenizer, model.config)

    train(model, examples, examples, Recipe(batch=12, rate=0.03, steps=50))

    assert answer(model, tokenizer, [question for question, _ in pairs]) == [total for _, total in pairs]
