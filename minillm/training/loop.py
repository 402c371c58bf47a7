"""The training loop."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from ..data import Batch, Examples
from ..devices import device_of, has_bfloat16, seed_device
from ..errors import InputError
from ..metrics import count_labels, summed_loss
from ..recipes import Recipe
from . import processes
from .evaluation import evaluate
from .optimizer import Moments, Optimizer
from .schedule import Schedule, best_round


@dataclass
class Progress:
    """With the weights, all that a run needs to carry on."""

    seed: int = 0
    step: int = 0
    losses: list[float] = field(default_factory=list)  # of this round's batches
    history: list[dict[str, Any]] = field(default_factory=list)  # a row a round
    moments: Moments = field(default_factory=dict)
    best: dict[str, Tensor] = field(default_factory=dict)  # the weights of the best round, if kept


def train(model: nn.Module, data: Examples, held_out: Examples, recipe: Recipe, seed: int = 0) -> list[dict[str, Any]]:
    """Trains to the end. Each row returned has a round's step, epoch, mean training loss and held-out counts."""
    progress = Progress(seed)
    for _ in training_steps(model, data, held_out, recipe, progress):
        pass
    return progress.history


def training_steps(
    model: nn.Module, data: Examples, held_out: Examples, recipe: Recipe, progress: Progress
) -> Iterator[Schedule]:
    """Pauses after each step, where `model` and `progress` can be shown or saved."""
    device = device_of(model)
    bfloat16 = recipe.bfloat16 and has_bfloat16(device)
    optimizer = Optimizer(model, recipe, progress.moments, torch.bfloat16 if bfloat16 else torch.float32)
    processes.start_alike(model)
    per_epoch = math.ceil(len(data) / recipe.batch)
    schedule = Schedule(recipe, per_epoch, progress.history)
    model.train()
    while progress.step < schedule.end:
        epoch, place = divmod(progress.step, per_epoch)
        rows = shuffled(len(data), progress.seed, epoch)[place * recipe.batch :][: recipe.batch]
        # Seeded from the step, dropout needs no saved state to resume.
        seed_device(device, hash((progress.seed, progress.step, processes.rank())))
        loss = backpropagate(model, *data.parts(rows, epoch), bfloat16=bfloat16)
        if not math.isfinite(loss):
            raise InputError(f"training stopped: the loss became {loss} at step {progress.step + 1}")
        optimizer.step(progress.step, schedule.scale(progress.step))
        progress.step += 1
        progress.losses.append(loss)
        if schedule.ends_round(progress.step):
            _finish_round(model, held_out, recipe, progress, per_epoch)
            schedule = Schedule(recipe, per_epoch, progress.history)
        if progress.step == schedule.end and progress.best:
            model.load_state_dict(progress.best)
        yield schedule


def _finish_round(model: nn.Module, held_out: Examples, recipe: Recipe, progress: Progress, per_epoch: int) -> None:
    row = {"step": progress.step, "epoch": progress.step / per_epoch, "loss": fmean(progress.losses)}
    progress.history.append(row | {"held_out": asdict(evaluate(model, held_out))})
    progress.losses.clear()
    if recipe.keep_best and best_round(progress.history) == progress.step:
        progress.best = {name: weight.clone() for name, weight in model.state_dict().items()}


@lru_cache(maxsize=1)
def shuffled(count: int, seed: int, epoch: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(hash((seed, epoch))))


def backpropagate(model: nn.Module, *parts: Batch, bfloat16: bool = False) -> float:
    """Sets the gradients of the mean loss over all the parts' labels, and returns that loss."""
    model.zero_grad()
    loss, label_count = 0.0, sum(count_labels(part[-1]) for part in parts)
    for part in processes.own_rows(parts):
        *inputs, labels = (tensor.to(device_of(model)) for tensor in part)
        with torch.autocast("cpu", enabled=bfloat16):  # the loss itself stays float32
            share = summed_loss(model(*inputs), labels) / max(1, label_count)
        share.backward()
        loss += share.item()
    processes.add_gradients(model)
    return processes.added(loss)[0]
