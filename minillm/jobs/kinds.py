"""The table of kinds of run. Nothing else asks which class a model has."""

from torch import nn

from ..errors import InputError
from .kind import Kind
from .pairs import PairsKind, TransformerKind
from .text import TextKind

KINDS: dict[str, Kind] = {kind.name: kind for kind in (TextKind(), PairsKind(), TransformerKind())}


def kind_of(model: nn.Module) -> Kind:
    for kind in reversed(KINDS.values()):  # the transformer's config is a language model's too
        if isinstance(model, kind.model_class) and isinstance(model.config, kind.config_class):
            return kind
    raise InputError(f"only a DecoderLM or a Seq2Seq can be saved, not a {type(model).__name__}")
