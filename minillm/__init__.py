"""An executable specification of small language models.

Names are imported on first use, so that `minillm --help` does not wait for torch.
"""

lazy from .checker import check, examine
lazy from .data.tokenizer import Tokenizer
lazy from .errors import InputError
lazy from .fast.generation import generate
lazy from .jobs.pairs import answer
lazy from .jobs.saving import load, save
lazy from .model.backends import causal_attention
lazy from .model.config import LMConfig, Seq2SeqConfig
lazy from .model.lm import DecoderLM
lazy from .model.seq2seq import Seq2Seq
lazy from .probe.adapter import Adapter
lazy from .specification import check_mine
lazy from .tracer.trace import trace

__all__ = [
    "Adapter", "DecoderLM", "InputError", "LMConfig", "Seq2Seq", "Seq2SeqConfig", "Tokenizer",
    "answer", "causal_attention", "check", "check_mine", "examine", "generate", "load", "save", "trace",
]  # fmt: skip
