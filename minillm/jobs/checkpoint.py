"""The checkpoint format: a model, its vocabulary and the state of its training."""

import io
import zipfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..data import Tokenizer
from ..errors import InputError, is_out_of_memory
from ..recipes import Recipe
from ..training import Progress
from .kind import Kind, Reading
from .kinds import KINDS

FORMAT = 2  # format 1 lacks some fields, and their defaults are what it meant


@dataclass(frozen=True)
class Training:
    recipe_name: str
    recipe: Recipe
    digest: str  # of the data
    reading: Reading
    progress: Progress
    finished: bool


@dataclass(frozen=True)
class Checkpoint:
    kind: Kind
    model: Any
    tokenizer: Tokenizer | None
    training: Training | None = None

    def __post_init__(self) -> None:
        if self.tokenizer is not None and len(self.tokenizer) != self.model.config.vocab_size:
            raise InputError(
                f"the tokenizer has {len(self.tokenizer)} tokens, but the model {self.model.config.vocab_size}"
            )

    def contents(self) -> dict[str, Any]:
        tokenizer, training = self.tokenizer, self.training
        return {
            "minillm_format": FORMAT,
            "kind": self.kind.name,
            "config": asdict(self.model.config),
            "vocabulary": tokenizer and {"characters": tokenizer.characters, "specials": tokenizer.specials},
            "weights": _on_cpu(self.model.state_dict()),
            "training": training and {
                "recipe_name": training.recipe_name,
                "recipe": asdict(training.recipe),
                "data": training.digest,
                "progress": _on_cpu(vars(training.progress)),
                "finished": training.finished,
                **asdict(training.reading),
            },
        }  # fmt: skip

    def as_bytes(self) -> bytes:
        """torch's own writer would hide a full disk behind an obscure error."""
        torch.save(self.contents(), packed := io.BytesIO())
        return packed.getvalue()


def _on_cpu(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _on_cpu(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_on_cpu, value))
    return value.cpu() if isinstance(value, Tensor) else value


def from_contents(contents: dict[str, Any]) -> Checkpoint:
    """The model is on the CPU, in evaluation mode."""
    kind, weights, saved = KINDS[contents["kind"]], contents["weights"], contents["training"]
    with torch.random.fork_rng(devices=[]):  # loading should not move the caller's random numbers
        model = kind.model_class(kind.config_class(**contents["config"]))
    model.to(next(iter(weights.values())).dtype).load_state_dict(weights)
    training = saved and Training(
        saved["recipe_name"],
        Recipe(**saved["recipe"]),
        saved["data"],
        Reading(saved.get("separator"), saved.get("columns")),
        Progress(**saved["progress"]),
        saved.get("finished", True),  # if it is not known, the model is worth keeping
    )
    return Checkpoint(kind, model.eval(), contents["vocabulary"] and Tokenizer(**contents["vocabulary"]), training)


def read(path: str | Path) -> Checkpoint:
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
        return from_contents(contents)
    except (KeyError, TypeError, ValueError, AttributeError, RuntimeError, StopIteration) as error:
        if is_out_of_memory(error):
            raise
        raise InputError(f"{path}: damaged checkpoint: {' '.join(str(error).split())[:200]}") from error
