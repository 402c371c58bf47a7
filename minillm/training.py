"""One training loop, for both models and for any number of processes."""

import math
from collections.abc import Iterator
from dataclasses import asdict, astuple, dataclass, field
from functools import lru_cache
from statistics import fmean
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .data import Batch, Examples, batches
from .decoding import device_of, evaluating, free_run
from .kernel.shortcuts import shortcut
from .limits import InputError
from .metrics import Score, count_labels, score_predictions, summed_loss
from .optimizer import Moments, Optimizer
from .recipes import Recipe
from .schedule import Schedule
from .seq2seq import Seq2Seq


@dataclass
class Progress:
    """With the weights, all that a run needs to carry on."""

    seed: int = 0
    step: int = 0
    losses: list[float] = field(default_factory=list)  # of this round's batches
    history: list[dict[str, Any]] = field(default_factory=list)  # a row a round
    moments: Moments = field(default_factory=dict)
    best: dict[str, Tensor] = field(default_factory=dict)  # the weights with the lowest held-out loss, if kept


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
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    bfloat16 = recipe.bfloat16 and device.type == "cpu" and _has_bfloat16()
    optimizer = Optimizer(model, recipe, progress.moments, torch.bfloat16 if bfloat16 else torch.float32)
    replica = nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    per_epoch = math.ceil(len(data) / recipe.batch)
    schedule = Schedule(recipe, per_epoch, progress.history)
    model.train()
    while progress.step < schedule.end:
        epoch, place = divmod(progress.step, per_epoch)
        rows = shuffled(len(data), progress.seed, epoch)[place * recipe.batch :][: recipe.batch]
        # Seeded from the step, dropout needs no saved state to resume.
        generator.manual_seed(hash((progress.seed, progress.step, rank())))
        loss = backpropagate(replica, data.batch(rows, epoch), bfloat16)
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
    score = evaluate(model, held_out)
    if recipe.keep_best and all(score.loss < Score(**row["held_out"]).loss for row in progress.history):
        progress.best = {name: weight.clone() for name, weight in model.state_dict().items()}
    row = {"step": progress.step, "epoch": progress.step / per_epoch, "loss": fmean(progress.losses)}
    progress.history.append(row | {"held_out": asdict(score)})
    progress.losses.clear()


@lru_cache(maxsize=1)
def shuffled(count: int, seed: int, epoch: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(hash((seed, epoch))))


def backpropagate(model: nn.Module, batch: Batch, bfloat16: bool = False) -> float:
    """Sets the gradients of the whole batch's mean loss, and returns that loss. Each process does its own rows."""
    rows = range(len(batch[-1]))[rank() :: _processes()]
    # A process with no row must still join the others' exchange, so it runs the first row for nothing.
    *inputs, labels = ((part[rank() :: _processes()] if rows else part[:1]).to(device_of(model)) for part in batch)
    with torch.autocast("cpu", enabled=bfloat16):  # the loss itself stays float32
        share = summed_loss(model(*inputs), labels) * bool(rows) / max(1, count_labels(batch[-1]))
    model.zero_grad()
    (share * _processes()).backward()  # DistributedDataParallel averages, and shares should add
    return summed_over_processes(share.item())[0]


def evaluate(model: nn.Module, examples: Examples, batch: int | None = None) -> Score:
    """Scores every example once. A seq2seq's accuracy is that of its own free-running answers."""
    score = Score()
    longest = max(part.size(1) for part in examples.batch(torch.tensor([0])))
    batch = batch or max(1, 2048 // longest)  # larger tensors are mapped afresh each time, which is slower
    with evaluating(model):
        forward = model if isinstance(model, Seq2Seq) else shortcut(model)  # the same code, with faster products
        for parts in batches(examples, batch, rank(), _processes()):
            *inputs, labels = (part.to(device_of(model)) for part in parts)
            logits = forward(*inputs)
            score += Score(summed_loss(logits, labels).item(), count_labels(labels))
            if isinstance(model, Seq2Seq):
                score += score_predictions(free_run(model, inputs[0]), labels, model.config.pad_id)
            else:
                score += score_predictions(logits.argmax(dim=-1), labels)
    loss_sum, *counts = summed_over_processes(*astuple(score))
    return Score(loss_sum, *map(int, counts))


def summed_over_processes(*numbers: float) -> list[float]:
    totals = torch.tensor(numbers, dtype=torch.float64)
    if dist.is_initialized():
        dist.all_reduce(totals)
    return totals.tolist()


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def _processes() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def _has_bfloat16() -> bool:
    """Where it is emulated, it is slower than float32."""
    return torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
