"""From files to batches of ids."""

from .corpora import default_text, longer_sums, random_tokens, sums
from .examples import Batch, Examples, Rows, Windows, batches, next_token_labels
from .layout import Pair, as_question, encode_questions
from .pairs import Pairs, teacher_inputs
from .tokenizer import Tokenizer

__all__ = [
    "Batch", "Examples", "Pair", "Pairs", "Rows", "Tokenizer", "Windows", "as_question", "batches", "default_text",
    "encode_questions", "longer_sums", "next_token_labels", "random_tokens", "sums", "teacher_inputs",
]  # fmt: skip
