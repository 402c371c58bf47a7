"""Several processes, each with its own rows of every batch. With one process, nothing here changes anything."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import nn

from ..data import Batch


@contextmanager
def joined(device: torch.device) -> Iterator[None]:
    """Joins the other processes, if torchrun has started any."""
    if not (dist.is_torchelastic_launched() and int(os.environ["WORLD_SIZE"]) > 1):
        yield
        return
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    try:
        yield
    finally:
        dist.destroy_process_group()


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def own_rows(parts: tuple[Batch, ...]) -> list[Batch]:
    return [tuple(tensor[rank() :: count()] for tensor in part) for part in parts if len(part[0]) > rank()]


def start_alike(model: nn.Module) -> None:
    if dist.is_initialized():
        for weight in model.state_dict().values():
            dist.broadcast(weight, src=0)


def add_gradients(model: nn.Module) -> None:
    """In one exchange. A process that had no row adds zeros."""
    if dist.is_initialized():
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        total = torch.cat([(torch.zeros_like(w) if w.grad is None else w.grad).flatten() for w in weights])
        dist.all_reduce(total)
        for weight, gradient in zip(weights, total.split([weight.numel() for weight in weights]), strict=True):
            weight.grad = gradient.view_as(weight)


def added(*numbers: float) -> list[float]:
    """Each number, summed over the processes."""
    if not dist.is_initialized():
        return list(numbers)
    device = "cpu" if "cpu:" in dist.get_backend_config() else "cuda"  # NCCL alone exchanges nothing else
    totals = torch.tensor(numbers, dtype=torch.float64, device=device)
    dist.all_reduce(totals)
    return totals.tolist()
