"""A prompt, as the commands read it."""

from ..checkpoint import Model
from ..data import as_question
from ..limits import InputError
from ..seq2seq import Seq2Seq
from ..tokenizer import Tokenizer


def read_prompt(typed: str, model: Model, tokenizer: Tokenizer) -> str:
    if isinstance(model, Seq2Seq):
        return as_question(typed, tokenizer, model.config)
    if not (text := tokenizer.as_typed(typed)):
        raise InputError("the prompt is empty")
    return text
