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


def longer_sums(count: int, digits: int, seed: int = 0) -> list[Pair]:
    """One operand has a digit more than any of `sums`. The other is shorter, so question and answer still fit."""
    draw, found = random.Random(seed), []
    for _ in range(count):
        operands = [draw.randrange(10**digits, 9 * 10**digits), draw.randrange(10 ** draw.randint(1, digits - 1))]
        a, b = draw.sample(operands, 2)
        found.append((f"{a}+{b}", str(a + b)))
    return found


def default_text() -> str:
    """Python's own help topics, so that nothing is downloaded."""
    from pydoc_data.topics import topics

    return "\n".join(dict.fromkeys(topics.values()))  # some topics are listed under two names
