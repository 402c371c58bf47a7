"""Data that needs no download."""

import random

import torch
from torch import Tensor

from ..errors import InputError
from .layout import Pair


def random_tokens(rows: int, length: int, vocab_size: int, seed: int) -> Tensor:
    return torch.randint(vocab_size, (rows, length), generator=torch.Generator().manual_seed(seed))


def sums(count: int, digits: int = 3, seed: int = 0) -> list[Pair]:
    """Different sums, even with the operands swapped. An operand's length is drawn first, so many are short."""
    if count > 10**digits * (10**digits + 1) // 2:
        raise InputError(f"there are fewer than {count:,} different sums of {digits}-digit numbers")
    draw = random.Random(seed)
    found: dict[tuple[int, int], Pair] = {}
    while len(found) < count:
        a, b = (draw.randrange(10 ** draw.randint(1, digits)) for _ in range(2))
        found.setdefault((min(a, b), max(a, b)), (f"{a}+{b}", str(a + b)))
    return list(found.values())


def default_text() -> str:
    """Python's own help topics, so that nothing is downloaded."""
    from pydoc_data.topics import topics

    return "\n".join(dict.fromkeys(topics.values()))  # some topics are listed under two names
