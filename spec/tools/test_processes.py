"""Several processes give what one does."""

import pytest
import torch
import torch.distributed as dist
from hypothesis import example
from hypothesis import strategies as st

from minillm import LMConfig
from minillm.data import Rows, Windows
from minillm.metrics import Score
from minillm.training import backpropagate, evaluate
from minillm.training.processes import add_gradients, added, start_alike

from ..support.drawing import given
from ..support.expect import assert_close
from ..support.ledger import claim
from ..support.observe import count_parameters, gradients_of, whole
from ..support.strategies import random_ids, scrambled, sizes

TINY = LMConfig(vocab_size=7, width=8, heads=2, layers=1, context=5)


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


def test_every_process_starts_from_the_first_ones_weights(monkeypatch):
    model = scrambled(TINY, "cpu")
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "broadcast", lambda tensor, src: tensor.fill_(7 + src))  # process n holds only 7 + n

    start_alike(model)

    assert all((weight == 7).all() for weight in model.parameters())


def test_a_process_without_rows_gets_the_others_gradients(monkeypatch):
    model = scrambled(TINY, "cpu")
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "all_reduce", lambda total: total.add_(torch.arange(len(total))))

    add_gradients(model)

    assert_close(gradients_of(model), torch.arange(count_parameters(model)))


def test_numbers_travel_on_the_gpu_if_the_processes_share_nothing_else(monkeypatch):
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "get_backend_config", lambda: "cuda:nccl")
    monkeypatch.setattr(dist, "all_reduce", lambda totals: None)
    devices, tensor = [], torch.tensor
    monkeypatch.setattr(torch, "tensor", lambda numbers, device=None, **_: devices.append(device) or tensor(numbers))

    assert (added(1.0), devices) == ([1.0], ["cuda"])
