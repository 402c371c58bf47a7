"""The two ways to answer a question: a GRU encodes it, or the language model continues it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..data import Pairs, Tokenizer, encode_questions, teacher_inputs
from ..data.continuations import AROUND_A_QUESTION, Continuations, encode_rows
from ..devices import device_of
from ..errors import MAX_LENGTH, InputError, require_sizes
from ..model.config import LMConfig, Seq2SeqConfig
from ..model.decoding import free_run
from ..model.lm import DecoderLM
from ..model.seq2seq import Seq2Seq
from ..training.answers import filled_in


@dataclass(frozen=True)
class TransformerConfig(LMConfig):
    """A language model's sizes, and the layout of the pairs that it was trained on."""

    source_length: int = 7
    target_length: int = 4
    reverse_source: bool = True
    reverse_target: bool = True
    equals_in_source: bool = False
    spaces_matter: bool = True
    usual_length: int | None = None  # longer questions are batched apart

    def __post_init__(self) -> None:
        require_sizes(MAX_LENGTH, source_length=self.source_length, target_length=self.target_length)
        object.__setattr__(self, "context", self.source_length + AROUND_A_QUESTION + self.target_length)
        super().__post_init__()

    pad_id = Seq2SeqConfig.pad_id


Answers = tuple[list[Tensor], list[list[int]]]  # the inputs of a call that is fed its own answers, and those


def _decoded(model: Seq2Seq, tokenizer: Tokenizer, questions: list[str]) -> Answers:
    source = encode_questions(questions, tokenizer, model.config).to(device_of(model))
    answers = free_run(model, source)
    return [source, teacher_inputs(answers, tokenizer.bos_id)], answers.tolist()


def _continued(model: Any, tokenizer: Tokenizer, questions: list[str]) -> Answers:
    room = model.config.target_length + 1
    rows, starts = encode_rows([(question, "") for question in questions], tokenizer, model.config, room)
    text = filled_in(model, rows.to(device_of(model)), tokenizer.pad_id)
    used = min(int(tokenizer.mask(text).sum(dim=1).max()), model.config.context)
    return [text[:, :used]], [row[start:][:room] for row, start in zip(text.tolist(), starts.tolist(), strict=True)]


@dataclass(frozen=True)
class Architecture:
    model: Any
    config: Any
    examples: type[Pairs]
    answer: Callable[[Any, Tokenizer, list[str]], Answers]  # for questions of one padded length


ARCHITECTURES = {
    "gru": Architecture(Seq2Seq, Seq2SeqConfig, Pairs, _decoded),
    "transformer": Architecture(DecoderLM, TransformerConfig, Continuations, _continued),
}


def architecture_of(config: Any) -> Architecture:
    for architecture in ARCHITECTURES.values():
        if isinstance(config, architecture.config):
            return architecture
    raise InputError("answer takes a seq2seq; use generate for a language model")
