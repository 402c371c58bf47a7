"""The search for repeated passages, against one that compares the passages themselves."""

import pytest
import torch
from hypothesis import strategies as st

from minillm.data import repeats
from minillm.data.repeats import kept_apart

from ..support.drawing import given


def without(text, other, length):
    """The text, less each stretch of this length that the other holds too."""
    known = {tuple(other[start : start + length]) for start in range(len(other) - length + 1)}
    starts = [start for start in range(len(text)) if tuple(text[start : start + length]) in known]
    repeated = {place for start in starts for place in range(start, start + length)}
    return [token for place, token in enumerate(text) if place not in repeated]


def noise(length):
    return torch.randint(30_000, (length,)).tolist()


def apart(training, *held_out):
    found = kept_apart(torch.tensor(training), list(map(torch.tensor, held_out)))
    return found and [text.tolist() for text in (found[0], *found[1])]


@given(piece=st.integers(1, 70), copied=st.integers(15, 45), start=st.integers(0, 55))
def test_a_held_out_text_loses_exactly_the_phrases_that_training_holds(piece, copied, start):
    training = noise(start + copied)
    held_out = noise(30) + training[start:] + noise(30)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(repeats, "_PIECE", piece)
        assert apart(training, held_out) == [training, without(held_out, training, 32)]


def test_a_phrase_is_found_at_the_very_start_and_in_no_place_by_chance():
    training = noise(60_000)
    fresh = noise(20_000)

    assert apart(training, training[:32] + fresh) == [training, fresh]


def test_a_phrase_in_another_order_is_another_phrase():
    training = noise(32)

    for place in range(1, 32):
        swapped = [training[place], *training[1:place], training[0], *training[place + 1 :]]
        assert apart(training, swapped) == [training, swapped]


def test_a_text_too_short_for_a_phrase_is_kept_apart_word_by_word():
    training, fresh = noise(50), noise(24)

    assert apart(training, training[:8] + fresh[:23]) == [training, fresh[:23]]
    assert apart(training, training[:8] + fresh) == [training, training[:8] + fresh]
    assert apart(training, fresh[:2]) == [training, fresh[:2]]


def test_training_gives_way_only_if_less_than_half_of_a_held_out_text_would_be_left():
    shared, own, fresh = noise(40), noise(40), noise(40)

    assert apart(own + shared, shared + fresh) == [own + shared, fresh]
    assert apart(own + shared, shared + fresh[1:]) == [own, shared + fresh[1:]]
    assert apart(own + shared, shared[:32]) == [own + shared[32:], shared[:32]]
    assert apart(own[1:] + shared, shared) is None
