"""What a file of pairs says about how its questions are laid out."""

import pytest

from minillm import Seq2SeqConfig, Tokenizer
from minillm.data import encode_questions
from minillm.data.layout import layout_of, tidy


def layout(*questions):
    return layout_of([(question, "1") for question in questions])[1]


@pytest.mark.parametrize("questions, inside", [(["1+1=", "2"], False), (["x=1", "2"], True), (["2", "="], True)])
def test_an_equals_sign_belongs_to_the_question_unless_it_only_ends_it(questions, inside):
    assert layout(*questions)["equals_in_source"] is inside


def test_spaces_count_in_words_and_not_in_arithmetic():
    assert layout("1 + 1")["source_length"] == 3
    assert layout("1 + 1", "a - b")["source_length"] == 5
    assert layout("1\t+1")["source_length"] == 4
    assert [tidy("1 + 1", Seq2SeqConfig(spaces_matter=matter)) for matter in (False, True)] == ["1+1", "1 + 1"]


def test_short_questions_get_a_length_of_their_own_if_that_spares_over_a_third_of_the_reading():
    """Of 18 steps, two questions of 3 beside one of 6 spare 6, and two of 2 spare 8."""
    assert layout("111", "111", "111111")["usual_length"] is None
    assert layout("11", "11", "111111")["usual_length"] == 2


def test_a_batch_is_padded_for_its_longest_question():
    config = Seq2SeqConfig(source_length=5, usual_length=2)

    assert encode_questions(["9", "1+1"], Tokenizer(), config).shape == (2, 5)
    assert encode_questions(["9", "11"], Tokenizer(), config).shape == (2, 2)


def test_no_pairs_have_no_lengths():
    assert [layout()[name] for name in ("source_length", "usual_length", "target_length")] == [0, None, 0]
