"""What is refused, and the error that says why."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # the command line imports this file before it needs torch
    from torch import Tensor

MAX_FILE_BYTES = 500_000_000
MAX_PAIR_LENGTH = 1_000  # characters on one line of a file of pairs
MAX_CHARACTERS = 30_000  # different ones in a vocabulary; every id then fits in 16 bits
MAX_PARAMETERS = 500_000_000
MAX_LAYERS = 1_000
MAX_LENGTH = 1_000_000  # tokens in a context or a continuation


class InputError(ValueError):
    """Bad input. The message is one line that names the cause."""


class ScriptCrashed(InputError):
    """The user's script raised an error before it trained."""


def is_out_of_memory(error: BaseException) -> bool:
    """torch has a class for it only on a GPU."""
    said = isinstance(error, RuntimeError) and re.search(
        "out of memory|allocate memory|not enough memory|bad_alloc", str(error)
    )
    return isinstance(error, MemoryError) or bool(said)


@contextmanager
def blaming(place: object) -> Iterator[None]:
    """Puts the file, or whatever else the bad input came from, in front of the message."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}" if place else error) from None


def require_sizes(limit: int, **sizes: int) -> None:
    for name, size in sizes.items():
        if not isinstance(size, int) or not 1 <= size <= limit:
            raise InputError(f"{name} must be a whole number from 1 to {limit:,}, not {size!r}")


def require_length(name: str, text: str, limit: int) -> None:
    if len(text) > limit:
        raise InputError(f"the {name} has {len(text):,} characters, but at most {limit:,} fit")


def require_choice(name: str, value: str, *choices: str) -> None:
    if value not in choices:
        raise InputError(f"{name} must be {', '.join(choices[:-1])} or {choices[-1]}, not {value!r}")


def require_ids(ids: Tensor, vocab_size: int) -> None:
    if ids.dim() != 2 or ids.numel() == 0 or ids.is_floating_point():
        raise InputError(f"ids must be integers of shape (batch, length), not empty; got {list(ids.shape)} {ids.dtype}")
    import torch

    if not torch.compiler.is_compiling():  # a compiled graph cannot branch on values
        lowest, highest = map(int, ids.aminmax())
        if lowest < 0 or highest >= vocab_size:
            raise InputError(f"id {lowest if lowest < 0 else highest} is outside a vocabulary of {vocab_size}")


def require_room(length: int, context: int) -> None:
    if length > context:
        raise InputError(f"{length} tokens do not fit a context of {context}")


def require_keys(q: Tensor, k: Tensor, v: Tensor) -> None:
    T, S, values = q.shape[-2], k.shape[-2], v.shape[-2]
    if T > S or values != S:
        raise InputError(f"attention needs a key and a value for each query, not {S} and {values} for {T}")


def require_generation(
    model: Any, ids: Tensor, max_new_tokens: int, temperature: float, top_k: int | None, top_p: float | None
) -> None:
    if not hasattr(model, "new_cache"):
        raise InputError("generate continues a language model's text; use answer for a seq2seq")
    require_ids(ids, model.config.vocab_size)
    if not 0 <= max_new_tokens <= MAX_LENGTH:
        raise InputError(f"max_new_tokens must be from 0 to {MAX_LENGTH:,}, not {max_new_tokens}")
    if not 0 <= temperature < math.inf:
        raise InputError(f"temperature must be 0 or more, not {temperature}")
    if top_k is not None and top_k < 1:
        raise InputError(f"top_k must be 1 or more, not {top_k}")
    if top_p is not None and not 0 < top_p <= 1:
        raise InputError(f"top_p must be more than 0 and at most 1, not {top_p}")
