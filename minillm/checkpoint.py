"""A model, its vocabulary and the state of its training, in one file."""

import inspect
import io
import os
import secrets
import shutil
import time
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from glob import escape
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .decoding import evaluating
from .devices import device_of
from .limits import InputError, is_out_of_memory
from .lm import DecoderLM, LMConfig
from .seq2seq import Seq2Seq, Seq2SeqConfig
from .tokenizer import Tokenizer

FORMAT = 2  # format 1 lacks some fields, and their defaults are what it meant
KINDS: dict[str, Any] = {"lm": (DecoderLM, LMConfig), "seq2seq": (Seq2Seq, Seq2SeqConfig)}
Model = DecoderLM | Seq2Seq
HELD_OPEN = 5.0  # seconds to wait for a file that another program has open, which on Windows bars replacing it


def save(path: str | Path, model: nn.Module, tokenizer: Tokenizer | None) -> None:
    """Refuses a model that would not load as it is. `path` holds either the old checkpoint or the whole new one."""
    inner = _unwrapped(model)
    _require_same_vocabulary(inner, tokenizer)
    contents = contents_of(inner, tokenizer, None)
    if change := _what_loading_changes(inner, contents):
        raise InputError(f"the model would not load as it is, as {change}; save its state_dict() with torch.save")
    write(path, contents)


def _unwrapped(model: nn.Module) -> Model:
    """torch.compile and DistributedDataParallel wrap the model, and would prefix its weights' names."""
    if isinstance(model, Model):
        return model
    children = dict(model.named_children()) if isinstance(model, nn.Module) else {}
    if list(children) not in (["module"], ["_orig_mod"]) or list(model.parameters(recurse=False)):
        raise InputError(f"only a DecoderLM or a Seq2Seq can be saved, not a {type(model).__name__}")
    return _unwrapped(*children.values())


def contents_of(model: Model, tokenizer: Tokenizer | None, training: dict[str, Any] | None) -> dict[str, Any]:
    contents = {
        "minillm_format": FORMAT,
        "kind": kind_of(model),
        "config": asdict(model.config),
        "vocabulary": tokenizer and {"characters": tokenizer.characters, "specials": tokenizer.specials},
        "weights": model.state_dict(),
        "training": training,
    }
    return torch.utils._pytree.tree_map_only(Tensor, Tensor.cpu, contents)


def _what_loading_changes(model: Model, contents: dict[str, Any]) -> str | None:
    try:
        loaded = _model_from(contents)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        return "its weights are not those that its config describes"
    ours, theirs = dict(_features(loaded)), dict(_features(model))
    for name in [*ours, *(name for name in theirs if name.endswith("forward"))]:
        if ours.get(name) != theirs.get(name):
            return f"{name} is not what its config describes"
    ids = [torch.tensor([[0, model.config.vocab_size - 1]])[:, : getattr(model.config, "context", 2)]]
    ids *= 1 if isinstance(model, DecoderLM) else 2
    with evaluating(model):  # a hook shows nowhere else
        should_be, saw = model(*(x.to(device_of(model)) for x in ids)).cpu(), loaded(*ids)
    rounds_alike = saw.itemsize >= 4 and device_of(model).type == "cpu"
    close = 1e-4 if rounds_alike else 0.02 * float(saw.abs().nan_to_num(0, 0).max())
    if saw.shape != should_be.shape or not torch.allclose(saw, should_be.to(saw), close, close, equal_nan=True):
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


def write(path: str | Path, contents: dict[str, Any], standing_for: Path | None = None) -> None:
    """A file that stands for another gets its permissions, and its name in an error."""
    packed = io.BytesIO()  # torch's own writer would hide a full disk behind an obscure error
    torch.save(contents, packed)
    target = Path(path).resolve()
    partial = target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as file:
            with suppress(FileNotFoundError):
                shutil.copymode(standing_for or target, partial)  # a private model stays private
            file.write(packed.getbuffer())
            file.flush()
            os.fsync(file.fileno())
        replace_patiently(partial, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(standing_for or path)) from error  # a failed write names no file
    finally:
        partial.unlink(missing_ok=True)


def replace_patiently(new: Path, old: Path) -> None:
    give_up = time.monotonic() + HELD_OPEN
    while time.monotonic() < give_up:
        with suppress(PermissionError):
            new.replace(old)
            return
        time.sleep(0.05)
    new.replace(old)


def remove_partial_files(path: Path) -> None:
    """Those that a killed process left behind."""
    for partial in path.parent.glob(f".{escape(path.name)}.{'[0-9a-f]' * 8}.partial"):
        partial.unlink(missing_ok=True)


def load(path: str | Path, device: str | torch.device = "cpu") -> tuple[Model, Tokenizer | None]:
    """The model, in evaluation mode, and its tokenizer."""
    model, tokenizer, _ = load_run(path)
    return model.to(device), tokenizer


def load_run(path: str | Path) -> tuple[Model, Tokenizer | None, dict[str, Any] | None]:
    with open(path, "rb") as file:
        try:
            if zipfile.ZipFile(file).testzip():  # torch does not check the sums that it writes
                raise zipfile.BadZipFile
            file.seek(0)
            contents = torch.load(file, map_location="cpu", weights_only=True)
            version = int(contents["minillm_format"])
        except Exception as error:  # unpickling a foreign file can raise nearly anything
            if is_out_of_memory(error):
                raise
            raise InputError(f"{path}: not a minillm checkpoint, or cut short or damaged") from error
    if not 1 <= version <= FORMAT:
        raise InputError(f"{path}: checkpoint format {version}, but this release reads up to {FORMAT}; upgrade minillm")
    try:
        model = _model_from(contents)
        tokenizer = contents["vocabulary"] and Tokenizer(**contents["vocabulary"])
        _require_same_vocabulary(model, tokenizer)
        return model, tokenizer, contents["training"]
    except (KeyError, TypeError, ValueError, AttributeError, RuntimeError, StopIteration) as error:
        if is_out_of_memory(error):
            raise
        raise InputError(f"{path}: damaged checkpoint: {' '.join(str(error).split())[:200]}") from error


def _model_from(contents: dict[str, Any]) -> Model:
    model_class, config_class = KINDS[contents["kind"]]
    with torch.random.fork_rng(devices=[]):  # loading should not move the caller's random numbers
        model = model_class(config_class(**contents["config"]))
    model.to(next(iter(contents["weights"].values())).dtype).load_state_dict(contents["weights"])
    return model.eval()


def kind_of(model: Model) -> str:
    return "lm" if isinstance(model, DecoderLM) else "seq2seq"


def _require_same_vocabulary(model: Model, tokenizer: Tokenizer | None) -> None:
    if tokenizer is not None and len(tokenizer) != model.config.vocab_size:
        raise InputError(f"the tokenizer has {len(tokenizer)} tokens, but the model {model.config.vocab_size}")
