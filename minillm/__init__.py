"""An executable specification of small language models.

Names are imported on first use, so that `minillm --help` does not wait for torch.
"""

from importlib import import_module
from typing import Any

_HOMES = {
    "attention": ["causal_attention"],
    "lm": ["DecoderLM", "LMConfig"],
    "seq2seq": ["Seq2Seq", "Seq2SeqConfig"],
    "tokenizer": ["Tokenizer"],
    "decoding": ["generate", "answer"],
    "checkpoint": ["save", "load"],
    "limits": ["InputError"],
    "probe.trace": ["trace"],
    "probe.adapter": ["Adapter"],
    "spec.checker": ["check", "examine"],
}
__all__ = [name for names in _HOMES.values() for name in names]


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(import_module(f"minillm.{home}"), name)
            return globals()[name]
    raise AttributeError(f"module 'minillm' has no attribute {name!r}")
