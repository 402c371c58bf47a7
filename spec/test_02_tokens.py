"""Tokens: from text to ids and back."""

import torch
from hypothesis import example
from hypothesis import strategies as st

from minillm import Seq2SeqConfig, Tokenizer
from minillm.data import encode_questions

from . import parts
from .support.drawing import given
from .support.expect import assert_equal
from .support.ledger import claim
from .support.strategies import texts

PAD, UNK, BOS, EOS = 12, 13, 14, 15
prose = st.text("059+ aZé²１你好🙂\n", min_size=1, max_size=9)


@claim("vocab.ids")
def test_the_vocabulary_is_ten_digits_two_signs_and_four_special_tokens():
    """An id is only a row number in a table. That the digit 7 has the id 7 helps the reader, not the model."""
    tokenizer, config = Tokenizer(), Seq2SeqConfig()

    assert tokenizer.tokens == [*"0123456789+=", "<|pad|>", "<|unk|>", "<|bos|>", "<|eos|>"]
    assert [tokenizer.ids[token] for token in tokenizer.tokens] == list(range(16))
    assert (len(tokenizer), config.pad_id, config.bos_id) == (16, PAD, BOS)


@claim("vocab.from-text")
@given(text=prose)
@example(text="b+9a/0:")
def test_a_vocabulary_built_from_text_is_its_digits_and_then_its_other_characters_in_order(text):
    """Sorted, the ids depend only on which characters occur, and not on the order in which a set yields them."""
    digits = sorted(set(text) & set("0123456789"))
    others = sorted(set(text) - set(digits))

    assert Tokenizer.from_text(text, specials=False).tokens == digits + others
    assert len(Tokenizer.from_text(text)) == len(set(text)) + 4


@claim("tok.character-level")
@given(left=texts, right=texts)
@example(left="12+", right="8").via("the peek tutorial")
def test_each_character_becomes_one_id_whatever_stands_beside_it(left, right):
    """Nothing is merged and nothing is added: BOS and EOS appear only where they are spelled out."""
    encode = Tokenizer().encode

    assert len(encode(left)) == len(left)
    assert encode(left + right) == encode(left) + encode(right)
    assert encode(f"<|bos|>{left}<|eos|>", spelled_specials=True) == [BOS, *encode(left), EOS]


@claim("tok.round-trip")
@given(text=prose)
@example(text="12+8").via("the peek tutorial")
@example(text="你好\n<|pad|>")
def test_decoding_undoes_encoding_and_padding(text):
    """The model sees only ids, so whatever is lost here cannot be learned."""
    tokenizer = Tokenizer.from_text(text)

    assert tokenizer.decode(tokenizer.encode(text)) == text
    assert tokenizer.decode(tokenizer.pad([text], 12)[0]) == text


@claim("tok.pad-right")
@given(text=texts, length=st.integers(7, 20))
@example(text="12+8", length=7).via("the peek tutorial: [1, 2, 10, 8, 12, 12, 12] and [1, 1, 1, 1, 0, 0, 0]")
def test_padding_goes_on_the_right_and_the_mask_marks_what_is_not_padding(text, length):
    """A tensor is a rectangle, so short rows are filled. The mask remembers which part is real."""
    tokenizer = Tokenizer()
    spare = length - len(text)

    ids = tokenizer.pad([text], length)

    assert ids.tolist() == [tokenizer.encode(text) + [PAD] * spare]
    assert tokenizer.mask(ids).tolist() == [[1] * len(text) + [0] * spare]


@claim("tok.single-or-batch")
@given(batch=st.lists(texts, max_size=5))
def test_each_row_of_a_batch_is_its_text_encoded_alone(batch):
    """A question reads the same whichever others it is asked with."""
    tokenizer = Tokenizer()

    ids = tokenizer.pad(batch, 7)

    assert (ids.shape, ids.dtype) == ((len(batch), 7), torch.int64)
    for row, text in zip(ids, batch, strict=True):
        assert_equal(row, tokenizer.pad(text, 7)[0])


@claim("decode.skips-specials")
@given(text=texts)
def test_decoding_leaves_out_special_tokens_unless_asked_to_keep_them(text):
    """They are instructions to the model, not part of the answer."""
    tokenizer = Tokenizer()
    ids = [BOS, *tokenizer.encode(text), UNK, EOS, PAD]

    assert tokenizer.decode(ids) == text
    assert tokenizer.decode(ids, keep_specials=True) == f"<|bos|>{text}<|unk|><|eos|><|pad|>"


@claim("transform.plain")
@given(question=texts)
def test_without_reversal_a_question_is_only_encoded_and_padded(question):
    """The GRU then reads the padding last, just before the decoder takes over."""
    tokenizer = Tokenizer()

    plain = encode_questions([question, ""], tokenizer, Seq2SeqConfig(reverse_source=False))

    assert plain.tolist() == [tokenizer.encode(question) + [PAD] * (7 - len(question)), [PAD] * 7]


@claim("transform.reverse")
@given(question=texts.filter(bool), spare=st.integers(0, 4))
@example(question="12+8", spare=3).via("the peek tutorial: [12, 12, 12, 8, 10, 2, 1]")
@example(question="0123456789+=", spare=0)
def test_reversal_comes_after_padding_so_the_padding_is_read_first(question, spare):
    """A GRU remembers best what it read last. Reversed, that is the start of the question, not a run of padding."""
    ids = ["0123456789+=".index(character) for character in question]

    assert parts.encode_question(question, len(question) + spare) == [PAD] * spare + ids[::-1]


@claim("tok.as-typed")
def test_a_prompt_may_use_full_width_forms_and_spare_spaces():
    """A Chinese keyboard types １２＋８. Only forms that the vocabulary lacks are folded, and ² is not a wide 2."""
    assert Tokenizer().as_typed("１２ ＋　８") == "12+8"
    assert Tokenizer().as_typed("3²") == "3²"
    assert Tokenizer("1１ ").as_typed("1 １") == "1 １"
    assert Tokenizer("é").as_typed("e\N{COMBINING ACUTE ACCENT}") == "é"  # one letter, as in a file
