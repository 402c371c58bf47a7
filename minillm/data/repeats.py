"""Keeps a text's held-out passages apart from its training text, when the text repeats itself."""

import torch
import torch.nn.functional as F
from torch import Tensor

PARAGRAPH, PHRASE, WORD = 256, 32, 8  # in tokens; each is a power of two
_PIECE = 1 << 18
_MULTIPLIER = 0x2545F4914F6CDD1D


def kept_apart(training: Tensor, held_out: list[Tensor]) -> tuple[Tensor, list[Tensor]] | None:
    """The same texts, with no phrase on both sides. None if that would cost either side over half of its length.

    Cutting from the held-out side costs the model nothing. Only if that leaves too little to score does training
    lose its copies of held-out paragraphs, or else of held-out phrases.
    """
    phrase = PHRASE if min(map(len, held_out)) >= PHRASE else WORD
    held, sizes = torch.cat(held_out), [len(text) for text in held_out]
    for length in (0, PARAGRAPH, phrase):
        rest = training[~_covered(_places(training, held, length)[0], length)] if length else training
        if 2 * len(rest) < len(training):
            return None
        seen = _covered(_places(rest, held, phrase)[1], phrase).split(sizes)
        fresh = [text[~mask] for text, mask in zip(held_out, seen, strict=True)]
        if all(2 * len(new) >= max(4, size) for new, size in zip(fresh, sizes, strict=True)):
            return rest, fresh
    return None


def _places(long: Tensor, short: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """For each text, where a stretch of `length` tokens starts that the other holds too."""
    in_long, in_short = (torch.zeros(len(text), dtype=torch.bool) for text in (long, short))
    if len(short) < length:
        return in_long, in_short
    known, numbers = _hashes(short, length).unique(return_inverse=True)
    met, sieve = torch.zeros(len(known), dtype=torch.bool), torch.zeros(1 << 22, dtype=torch.bool)
    sieve[known >> 42] = True  # rules out nearly every stretch without a search
    for start in range(0, len(long) - length + 1, _PIECE):
        hashes = _hashes(long[start : start + _PIECE + length - 1], length)
        places = sieve[hashes >> 42].nonzero()[:, 0]
        nearest = torch.searchsorted(known, hashes[places]).clamp(max=len(known) - 1)
        is_known = known[nearest] == hashes[places]
        in_long[start + places[is_known]] = met[nearest[is_known]] = True
    in_short[: len(numbers)] = met[numbers]
    return in_long, in_short


def _hashes(ids: Tensor, length: int) -> Tensor:
    """A number for each stretch. That of a stretch twice as long is made from those of its halves."""
    hashes = ids.long() + 1
    for power in range(length.bit_length() - 1):
        half, factor = 2**power, pow(_MULTIPLIER, 2**power, 2**63)
        hashes = torch.add(hashes[half:], hashes[:-half], alpha=factor)
    return hashes * _MULTIPLIER


def _covered(starts: Tensor, length: int) -> Tensor:
    """Every token of the stretches that start at these places."""
    for power in range(length.bit_length() - 1):
        starts = starts | F.pad(starts, (2**power, 0))[: len(starts)]
    return starts
