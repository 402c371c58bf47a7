"""Tells the checker what it cannot work out by itself."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from torch import Tensor, nn

from ..errors import InputError

EXAMPLE = """\
def adapter():  # minillm check FILE.py:adapter, or minillm.check(adapter())
    model = MyModel()
    def logits(ids):  # (B, T) token ids -> (B, T, V)
        return model(ids, make_mask(ids))
    return minillm.Adapter(model, logits)
    # For a decoder: Adapter(model, seq2seq=lambda source, target: ...)

Or let the script that trains it show the call: minillm check train.py"""


@dataclass(frozen=True)
class Adapter:
    """A model and the ways to use it. Ids are (B, T); logits may come back in any form that `check` understands."""

    model: nn.Module
    logits: Callable[[Tensor], Any] | None = None  # ids -> logits
    _: KW_ONLY
    loss: Callable[[Tensor, Tensor], Any] | None = None  # ids, labels -> loss
    batches: Iterable | None = None  # of (inputs, labels), as training sees them
    cached: Callable[[Tensor, Any], tuple[Any, Any]] | None = None  # new ids, cache or None -> logits, cache
    seq2seq: Callable[[Tensor, Tensor], Any] | None = None  # source, decoder's input -> logits
    source: Tensor | None = None  # one source (S,) that `seq2seq` takes, if seven random tokens will not do
    generate: Callable | None = None  # ids, or the model and ids, then options by name -> ids
    reference: nn.Module | Adapter | Callable[[Tensor], Any] | None = None  # it should give the same logits
    vocab_size: int | None = None
    context: int | None = None
    sequence_first: bool | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.model, nn.Module):
            raise InputError(f"expected a torch.nn.Module or a minillm.Adapter, not {_kind(self.model)}")
        for name in ("logits", "loss", "cached", "seq2seq", "generate"):
            if (value := getattr(self, name)) is not None and not callable(value):
                raise InputError(f"the adapter's {name} must be a function, not {_kind(value)}")
        for name in ("vocab_size", "context"):
            if (value := getattr(self, name)) is not None and not (isinstance(value, int) and value >= 2):
                raise InputError(f"the adapter's {name} must be a whole number of at least 2, not {value!r}")
        if not (self.reference is None or isinstance(self.reference, Adapter) or callable(self.reference)):
            raise InputError(f"the adapter's reference must be a model or a function, not {_kind(self.reference)}")
        if callable(self.batches):
            raise InputError("the adapter's batches must be a list or a loader, such as [get_batch()], not a function")
        if self.logits is not None and self.seq2seq is not None:
            raise InputError("an adapter takes logits or seq2seq, not both")


def _kind(value: object) -> str:
    return f"the class {value.__name__}: build it first" if inspect.isclass(value) else type(value).__name__
