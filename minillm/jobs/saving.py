"""`save` and `load`. What is saved comes back the same, or is refused."""

import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..data import Tokenizer
from ..devices import device_of
from ..errors import InputError, is_out_of_memory
from ..model.decoding import evaluating
from .checkpoint import Checkpoint, from_contents, read
from .kinds import kind_of
from .storage import write


def save(path: str | Path, model: nn.Module, tokenizer: Tokenizer | None) -> None:
    """Refuses a model that would not load as it is. `path` holds either the old checkpoint or the whole new one."""
    model = _unwrapped(model)
    checkpoint = Checkpoint(kind_of(model), model, tokenizer)
    if change := _what_loading_changes(checkpoint):
        raise InputError(f"the model would not load as it is, as {change}; save its state_dict() with torch.save")
    write(path, checkpoint.as_bytes())


def load(path: str | Path, device: str | torch.device = "cpu") -> tuple[Any, Tokenizer | None]:
    """The model, in evaluation mode, and its tokenizer."""
    checkpoint = read(path)
    return checkpoint.model.to(device), checkpoint.tokenizer


def _unwrapped(model: nn.Module) -> nn.Module:
    """torch.compile and DistributedDataParallel wrap the model, and would prefix its weights' names."""
    children = dict(model.named_children()) if isinstance(model, nn.Module) else {}
    is_wrapper = list(children) in (["module"], ["_orig_mod"]) and not list(model.parameters(recurse=False))
    return _unwrapped(*children.values()) if is_wrapper else model


def _what_loading_changes(checkpoint: Checkpoint) -> str | None:
    model = checkpoint.model
    try:
        loaded = from_contents(checkpoint.contents()).model
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        return "its weights are not those that its config describes"
    described, found = dict(_features(loaded)), dict(_features(model))
    for name in [*described, *(name for name in found if name.endswith("forward"))]:
        if described.get(name) != found.get(name):
            return f"{name} is not what its config describes"
    inputs = [ids[:, :2] for ids in checkpoint.kind.example_call(loaded, None, None)[0]]
    with evaluating(model):  # a hook shows nowhere else
        before, after = model(*(ids.to(device_of(model)) for ids in inputs)).cpu(), loaded(*inputs)
    rounds_alike = after.itemsize >= 4 and device_of(model).type == "cpu"
    close = 1e-4 if rounds_alike else 0.02 * float(after.abs().nan_to_num(0, 0).max())
    if after.shape != before.shape or not torch.allclose(after, before.to(after), close, close, equal_nan=True):
        return "something outside its weights, such as a hook, changes its logits"
    return None


def _features(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """Each module's code and settings, each weight's type, and which are one and the same."""
    first_names: dict[int, str] = {}
    for name, weight in model.named_parameters(remove_duplicate=False):
        yield name, (weight.dtype, first_names.setdefault(id(weight), name))
    for path, module in model.named_modules(remove_duplicate=False):
        forward = module.forward
        yield f"{path}.forward".lstrip("."), forward.__func__ if inspect.ismethod(forward) else forward
        for name, value in vars(module).items():
            if isinstance(value, bool | int | float) and name != "training" and not name.startswith("_"):
                yield f"{path}.{name}".lstrip("."), value
