"""Everything that a model holds, and how to put it back.

A deep copy would be simpler, but it is no isolation: a lambda in the copy still runs the original.
"""

import random
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

_REGISTRIES = ("_parameters", "_buffers", "_modules")
_BOOKKEEPING = set(vars(nn.Module()))
_LONGEST = 10_000  # a longer list or dict is a vocabulary or a data set


def members(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """Every object that the model can reach, registered or not, with its path."""
    seen, queue = set(), deque[tuple[str, Any, int]]([("", model, 0)])
    while queue:
        path, value, depth = queue.popleft()
        if id(value) in seen or isinstance(value, (str, int, float, type(None))):
            continue
        seen.add(id(value))
        yield path, value
        if isinstance(value, nn.Module):
            inside = {name: item for name, item in vars(value).items() if name not in _BOOKKEEPING}
            inside |= {name: item for registry in _REGISTRIES for name, item in getattr(value, registry).items()}
            depth = 0
        elif isinstance(value, (list, tuple, deque, dict)) and len(value) <= _LONGEST:
            inside = value if isinstance(value, dict) else {str(index): item for index, item in enumerate(value)}
        elif _is_plain_object(value) and depth < 2:  # deep enough for a cache, not for a whole trainer
            inside, depth = vars(value), depth + 1
        else:
            continue
        queue.extend((f"{path}.{name}".lstrip("."), item, depth) for name, item in inside.items())


def _is_plain_object(value: object) -> bool:
    foreign = type(value).__module__.partition(".")[0] in sys.stdlib_module_names and type(value) is not SimpleNamespace
    return hasattr(value, "__dict__") and not (foreign or isinstance(value, (Tensor, type)))


def is_weight(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or (tensor.requires_grad and tensor.is_leaf)


def tensors(model: nn.Module) -> list[Tensor]:
    return [value for _, value in members(model) if isinstance(value, Tensor) and value.layout == torch.strided]


class Snapshot:
    """The model's attributes, buffers and generators and, if asked, its weights and their gradients."""

    def __init__(self, model: nn.Module, weights: bool) -> None:
        self.containers: list[tuple[Any, Any]] = []
        self.generators: list[tuple[torch.Generator, Tensor]] = []
        for _, value in members(model):
            if isinstance(value, torch.Generator):
                self.generators.append((value, value.get_state()))
            elif isinstance(value, nn.Module):
                for names in filter(_plain, (vars(value), *(getattr(value, registry) for registry in _REGISTRIES))):
                    self.containers.append((names, names.copy()))
            elif _plain(value):
                self.containers.append((value, value.copy()))
            elif _is_plain_object(value):
                self.containers.append((vars(value), vars(value).copy()))
        saved = [tensor for tensor in tensors(model) if weights or not is_weight(tensor)]
        self.tensors = [(tensor, tensor.data, tensor.detach().clone()) for tensor in saved]
        self.gradients = [(tensor, tensor.grad, tensor.requires_grad) for tensor in saved if is_weight(tensor)]

    def restore(self) -> None:
        for container, items in self.containers:
            if _identities(container) != _identities(items):
                container.clear()
                (container.update if isinstance(container, dict) else container.extend)(items)
        for generator, state in self.generators:
            generator.set_state(state)
        for tensor, storage, values in self.tensors:
            if tensor.data_ptr() != storage.data_ptr() or tensor.shape != storage.shape:
                tensor.data = storage
            if not torch.equal(storage, values):
                overwrite(tensor, values)
        for tensor, gradient, trainable in self.gradients:
            tensor.grad = gradient
            if tensor.requires_grad != trainable:
                tensor.requires_grad = trainable


def _plain(value: Any) -> bool:
    return isinstance(value, (list, deque, dict)) and len(value) <= _LONGEST


def _identities(container: Any) -> list[int]:
    return list(map(id, container.values() if isinstance(container, dict) else container))


def overwrite(tensor: Tensor, values: Tensor) -> None:
    """In place, so that views follow, and behind autograd's back, so that a loss computed earlier stays usable."""
    with torch.inference_mode(tensor.is_inference()):
        tensor.data.copy_(values)


def seed_everything(seed: int, device: torch.device) -> None:
    random.seed(seed)
    (torch.default_generator.manual_seed if device.type == "cpu" else torch.manual_seed)(seed)
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed(seed)


@contextmanager
def random_state_kept(device: torch.device) -> Iterator[None]:
    generators = [(random.setstate, random.getstate())]
    if numpy_random := sys.modules.get("numpy.random"):
        generators.append((numpy_random.set_state, numpy_random.get_state()))
    try:
        with torch.random.fork_rng([] if device.type == "cpu" else None, device_type=device.type):
            yield
    finally:
        for set_state, state in generators:
            set_state(state)
