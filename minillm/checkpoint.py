"""A model, its vocabulary and the state of its training, in one file."""

import io
import os
import shutil
import zipfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .limits import InputError
from .lm import DecoderLM, LMConfig
from .seq2seq import Seq2Seq, Seq2SeqConfig
from .tokenizer import Tokenizer

FORMAT = 1
KINDS: dict[str, Any] = {"lm": (DecoderLM, LMConfig), "seq2seq": (Seq2Seq, Seq2SeqConfig)}
Model = DecoderLM | Seq2Seq


def save(
    path: str | Path, model: nn.Module, tokenizer: Tokenizer | None, training: dict[str, Any] | None = None
) -> None:
    """Whatever happens, `path` holds either the old checkpoint or the whole new one."""
    # torch.compile and DistributedDataParallel wrap the model, and would prefix its weights' names.
    inner = next((module for module in model.modules() if isinstance(module, Model)), None)
    if inner is None:
        raise InputError(f"only a DecoderLM or a Seq2Seq can be saved, not a {type(model).__name__}")
    _require_same_vocabulary(inner, tokenizer)
    contents = {
        "minillm_format": FORMAT,
        "kind": kind_of(inner),
        "config": asdict(inner.config),
        "vocabulary": tokenizer and {"characters": tokenizer.characters, "specials": tokenizer.specials},
        "weights": inner.state_dict(),
        "training": training,
    }
    packed = io.BytesIO()  # torch's own writer would hide a full disk behind an obscure error
    torch.save(torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, contents), packed)
    target = Path(path).resolve()
    partial = target.with_name(f".{target.name}.partial")
    try:
        with partial.open("wb") as file:
            if target.exists():
                shutil.copymode(target, partial)  # a private model stays private
            file.write(packed.getbuffer())
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error  # a failed write names no file
    finally:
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
            raise InputError(f"{path}: not a minillm checkpoint, or cut short or damaged") from error
    if version != FORMAT:
        raise InputError(f"{path}: checkpoint format {version}, but this release reads {FORMAT}; upgrade minillm")
    try:
        model_class, config_class = KINDS[contents["kind"]]
        with torch.random.fork_rng(devices=[]):  # loading should not move the caller's random numbers
            model = model_class(config_class(**contents["config"]))
        model.to(next(iter(contents["weights"].values())).dtype).load_state_dict(contents["weights"])
        tokenizer = contents["vocabulary"] and Tokenizer(**contents["vocabulary"])
        _require_same_vocabulary(model, tokenizer)
        return model.eval(), tokenizer, contents["training"]
    except (KeyError, TypeError, ValueError, AttributeError, RuntimeError, StopIteration) as error:
        raise InputError(f"{path}: damaged checkpoint: {' '.join(str(error).split())[:200]}") from error


def kind_of(model: Model) -> str:
    return "lm" if isinstance(model, DecoderLM) else "seq2seq"


def _require_same_vocabulary(model: Model, tokenizer: Tokenizer | None) -> None:
    if tokenizer is not None and len(tokenizer) != model.config.vocab_size:
        raise InputError(f"the tokenizer has {len(tokenizer)} tokens, but the model {model.config.vocab_size}")
