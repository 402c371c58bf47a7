"""An executable specification of small language models.

Names are imported on first use, so that `minillm --help` does not wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__all__ = [
    "Adapter", "DecoderLM", "InputError", "LMConfig", "Seq2Seq", "Seq2SeqConfig", "Tokenizer",
    "answer", "causal_attention", "check", "check_mine", "examine", "generate", "load", "save", "trace",
]  # fmt: skip

if TYPE_CHECKING:
    from .checker import check, examine
    from .data.tokenizer import Tokenizer
    from .errors import InputError
    from .fast.generation import generate
    from .jobs.pairs import answer
    from .jobs.saving import load, save
    from .model.backends import causal_attention
    from .model.config import LMConfig, Seq2SeqConfig
    from .model.lm import DecoderLM
    from .model.seq2seq import Seq2Seq
    from .probe.adapter import Adapter
    from .specification import check_mine
    from .tracer.trace import trace
else:
    _HOMES = {
        "checker": ["check", "examine"],
        "data.tokenizer": ["Tokenizer"],
        "errors": ["InputError"],
        "fast.generation": ["generate"],
        "jobs.pairs": ["answer"],
        "jobs.saving": ["load", "save"],
        "model.backends": ["causal_attention"],
        "model.config": ["LMConfig", "Seq2SeqConfig"],
        "model.lm": ["DecoderLM"],
        "model.seq2seq": ["Seq2Seq"],
        "probe.adapter": ["Adapter"],
        "specification": ["check_mine"],
        "tracer.trace": ["trace"],
    }

    def __getattr__(name: str) -> Any:
        for home, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(import_module(f".{home}", __name__), name)
                return globals()[name]
        raise AttributeError(f"module 'minillm' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
