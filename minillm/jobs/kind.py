"""What a kind of run must be able to do. kinds.py has the table of them."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from ..data import Examples, Tokenizer
from ..data.pair_file import Columns
from ..metrics import Score
from ..recipes import Recipe
from .job import Job


@dataclass(frozen=True)
class Reading:
    """What the user has said about the form of a file of pairs."""

    separator: str | None = None
    columns: Columns | None = None


@dataclass(frozen=True)
class Files:
    train: Path | None = None  # None is data that needs no file
    validation: Path | None = None
    reading: Reading = Reading()


@dataclass(frozen=True)
class Source:
    job: Job
    digest: str = ""  # of the training data, so that a run resumes only on the same
    overlap: int = 0  # validation questions, or sampled passages, that the training data also holds
    unscored: int = 0  # validation pairs or characters that the model could not read or write
    notes: tuple[str, ...] = ()  # on how the files were read


def digest_of(text: str, job: Job) -> str:
    """The number of examples tells whether a validation share was cut off."""
    return f"{hashlib.sha256(text.encode()).hexdigest()} {job.size}"


class Kind(ABC):
    name: str  # in a checkpoint, and in the table of recipes
    command: str  # what follows `minillm train`
    model_class: Any
    config_class: Any
    sizes: tuple[str, ...]  # the fields of its config that the command line may set
    accuracies: tuple[str, ...]  # the properties of a Score that mean something for it
    unscored_note: str  # with {} for their number

    @abstractmethod
    def source(self, files: Files, recipe: Recipe, seed: int, saved: tuple[Any, Any] | None = None) -> Source:
        """Reads the files and builds a new model. `saved` is the tokenizer and config of a run that is resumed."""

    @abstractmethod
    def scorable(
        self, path: Path, given: Reading, remembered: Reading, tokenizer: Tokenizer, config: Any, recipe: Recipe
    ) -> tuple[Examples, int]:
        """A file's examples, and how much of it such a model cannot read or write."""

    def arch_of(self, config: Any) -> str | None:
        """The `--arch` that builds such a model."""
        return None

    def counting(self, score: Score, unscored: int) -> Score:
        """The score to report, when some of the file could not be scored."""
        return score

    @abstractmethod
    def headline(self, score: Score) -> str: ...

    @abstractmethod
    def measures(self, score: Score) -> dict[str, float]: ...

    @abstractmethod
    def responses(self, model: Any, tokenizer: Any, prompts: dict[str, str], sampling: dict[str, Any]) -> Iterator[str]:
        """One for each prompt. The prompts are keyed by where they came from, and all are checked first."""

    @abstractmethod
    def example_call(self, model: Any, tokenizer: Any, prompt: str | None) -> tuple[list[Tensor], Tensor | None]:
        """The inputs and labels of one row, from the prompt or else at random."""

    @abstractmethod
    def tutorial_call(self, model: Any) -> tuple[list[Tensor], Tensor | None]:
        """Random inputs and labels, of the shapes that its tutorial prints."""
