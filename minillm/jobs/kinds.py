"""The table of kinds of run. Nothing else asks which class a model has."""

from torch import nn

from ..errors import InputError
from .kind import Kind
from .pairs import PairsKind
from .text import TextKind

KINDS: dict[str, Kind] = {kind.name: kind for kind in (TextKind(), PairsKind())}


def kind_of(model: nn.Module) -> Kind:
    for kind in KINDS.values():
        if isinstance(model, kind.model_class) and isinstance(model.config, kind.config_class):
            return kind
    raise InputError(f"only a DecoderLM or a Seq2Seq can be saved, not a {type(model).__name__}")
