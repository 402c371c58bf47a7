"""Training: one loop for both models."""

import math
from copy import deepcopy
from dataclasses import asdict, replace
from itertools import islice

import pytest
import torch
import torch.distributed as dist
from hypothesis import example, given, settings
from hypothesis import strategies as st

from minillm import LMConfig, Seq2SeqConfig, Tokenizer, answer
from minillm.data import IGNORE, Pairs, Rows, Windows, random_tokens, sums
from minillm.metrics import Score
from minillm.optimizer import Optimizer
from minillm.recipes import Recipe
from minillm.training import Progress, backpropagate, evaluate, train, training_steps

from .expect import assert_close, assert_differs, assert_equal, refused
from .ledger import claim
from .observe import gradients_of, inputs_of, weights_of, whole
from .oracles import losses_by_hand
from .strategies import fresh, lm_configs, random_ids, random_inputs, scrambled, seq2seq_configs, sizes

TINY = LMConfig(vocab_size=7, width=8, heads=2, layers=1, context=5)
DATA, HELD_OUT = (Rows(random_tokens(7, 5, 7, seed)) for seed in (0, 1))
TWO_EPOCHS = Recipe(batch=3, rate=0.01, epochs=2)  # three steps an epoch


@claim("train.gradient")
@given(config=lm_configs(dropout=0) | seq2seq_configs(), B=sizes)
def test_each_step_follows_the_gradient_of_this_batchs_mean_loss_alone(config, B, device):
    """torch adds new gradients to old ones, so the old must be cleared first."""
    model = scrambled(config, device).train()
    inputs, labels = random_inputs(model, B, 3), random_ids(model, B, 3)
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
    optimizer = Optimizer(model, Recipe(batch=1, rate=0.1, betas=(0.8, 0.9)), {}, torch.float32)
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
    optimizer = Optimizer(model, Recipe(batch=1, rate=0.1, muon_rate=0.2, momentum=0.9, decay=0.3), {}, torch.float32)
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

    Optimizer(model, Recipe(batch=1, rate=0.0, muon_rate=0.1), {}, torch.float32).step(0, scale=1.0)

    moved = [name for name, weight in model.named_parameters() if not weight.equal(before.get_parameter(name))]
    assert moved == [f"{part}.gru.weight_{kind}_l0" for part in ("encoder", "decoder") for kind in ("ih", "hh")]


@claim("module.loaders", "data.shuffled")
def test_training_meets_every_example_once_an_epoch_in_a_new_order_and_validation_in_file_order(device):
    """Shuffling keeps neighbours in the file from pulling the same way step after step. Validation needs none."""
    model, numbered = fresh(TINY, device), Rows(torch.arange(7)[:, None].expand(7, 2))
    seen = inputs_of(model)

    train(model, numbered, numbered, TWO_EPOCHS)

    assert [len(ids) for ids in seen] == [3, 3, 1, 7] * 2
    first, validation, second, _ = torch.cat(seen)[:, 0].view(4, 7).tolist()
    assert sorted(first) == sorted(second) == validation == list(range(7))
    assert first != second


@claim("history.per-epoch")
def test_each_epoch_adds_a_row_with_its_mean_loss_and_the_held_out_score(device):
    """At a rate of 0 nothing changes, so every row can be worked out beforehand."""
    model, six = scrambled(replace(TINY, dropout=0), device), Rows(DATA.ids[:6])
    ids, labels = whole(six)

    history = train(model, six, HELD_OUT, replace(TWO_EPOCHS, rate=0.0))

    assert [(row["step"], row["epoch"]) for row in history] == [(2, 1), (4, 2)]
    assert_close([row["loss"] for row in history], [losses_by_hand(model(ids.to(device)), labels).mean().item()] * 2)
    assert [row["held_out"] for row in history] == [asdict(evaluate(model, HELD_OUT))] * 2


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


def on_each_process(processes, work):
    """Plays each process in turn. Nothing is exchanged, so each result is that process's own share."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "is_initialized", lambda: True)
        patch.setattr(dist, "get_world_size", lambda: processes)
        patch.setattr(dist, "all_gather_object", lambda values, own: values.__setitem__(slice(None), [own]))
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
    assert_close(sum(gradients) / processes, gradient)  # DistributedDataParallel averages them


@claim("val.any-division")
@given(batch=sizes, processes=st.integers(2, 4))
@example(batch=3, processes=2).via("three batches for two processes")
def test_processes_share_a_validation_without_repeating_an_example(batch, processes, device):
    """torch's DistributedSampler repeats examples to even out the shares, and so counts them twice."""
    model = scrambled(TINY, device)

    score = sum(on_each_process(processes, lambda: evaluate(model, HELD_OUT, batch)), Score())

    assert score.sequences == len(HELD_OUT)
    assert_close(score.loss, evaluate(model, HELD_OUT).loss)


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
