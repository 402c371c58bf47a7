"""Files: the data that goes in and the checkpoint that comes out. Their odder forms are tried in spec/tools/."""

from fractions import Fraction

import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

from minillm import LMConfig, Seq2SeqConfig, Tokenizer, load, save
from minillm.files import read_text
from minillm.pair_file import PairFile

from .expect import assert_equal, refused
from .ledger import claim
from .strategies import fresh, lm_configs, random_inputs, scrambled, seq2seq_configs, sum_lists


@claim("file.split-at-equals")
@given(pairs=sum_lists)
def test_each_line_that_is_not_blank_is_split_at_its_equals_sign_and_trimmed(pairs, file_of):
    """A space or a carriage return left on an answer would be taught as part of it."""
    tidy = "".join(f"{question}={answer}\n" for question, answer in pairs)
    untidy = "\r\n \r\n".join(f" {question} = {answer} " for question, answer in pairs)

    assert list(PairFile(file_of(tidy))) == pairs
    assert list(PairFile(file_of(untidy))) == pairs


@claim("file.utf-8")
def test_a_file_is_read_as_utf_8_and_any_other_encoding_is_refused(file_of):
    """Read in another encoding, é becomes two characters, and the model learns them without complaint."""
    assert read_text(file_of("é你")) == "é你"
    with refused("data.txt, line 2: not UTF-8 text"):
        read_text(file_of("a\né", encoding="latin-1"))


@claim("checkpoint.round-trip")
@settings(max_examples=8)
@given(config=lm_configs() | seq2seq_configs(), dtype=st.sampled_from([torch.float32, torch.float16]))
@example(config=LMConfig(vocab_size=7), dtype=torch.float16)
def test_a_loaded_model_gives_the_logits_of_the_saved_one(config, dtype, file_of, device):
    """Loading builds a new, random model first. If the weights then failed to arrive, it would still run."""
    model, path = scrambled(config, device).to(dtype), file_of("")
    inputs = random_inputs(model, 2, 4)

    save(path, model, None)
    loaded, _ = load(path, device)

    assert loaded.config == config
    assert_equal(loaded(*inputs), model(*inputs))


@claim("checkpoint.wrapped")
def test_a_wrapped_model_is_saved_under_its_own_weights_names(file_of, device):
    """torch.compile and DistributedDataParallel put a prefix on each name, which a plain model does not know."""
    model, path = scrambled(LMConfig(vocab_size=7), device), file_of("")

    save(path, nn.ModuleDict({"module": model}), None)

    assert list(torch.load(path, weights_only=True)["weights"]) == list(model.state_dict())
    with refused("only a DecoderLM or a Seq2Seq can be saved, not a Linear"):
        save(path, nn.Linear(1, 1), None)


def altered_checkpoint(path, **changes):
    save(path, fresh(LMConfig(vocab_size=7), "cpu"), None)
    torch.save(torch.load(path, weights_only=True) | changes, path)
    return path


@claim("checkpoint.strict")
def test_a_checkpoint_whose_parts_do_not_fit_together_is_refused(file_of):
    """A lenient load would leave a missing weight random, and the model merely bad."""
    for changes, cause in [
        ({"weights": {"head.bias": torch.zeros(7)}}, "damaged checkpoint: Error(s) in loading state_dict"),
        ({"vocabulary": {"characters": "ab"}}, "damaged checkpoint: the tokenizer has 6 tokens, but the model 7"),
        ({"minillm_format": 3}, "checkpoint format 3, but this release reads up to 2"),
    ]:
        with refused(f"data.txt: {cause}"):
            load(altered_checkpoint(file_of(""), **changes))


@claim("checkpoint.only-data")
def test_loading_builds_nothing_but_tensors_and_plain_data(file_of, monkeypatch):
    """Unpickling any other object runs code of the file's choosing. This variable would switch torch's default off."""
    path = altered_checkpoint(file_of(""), training=Fraction(1, 2))
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")

    with refused("data.txt: not a minillm checkpoint"):
        load(path)


@claim("checkpoint.keeps-tie")
def test_the_tied_weight_is_still_one_parameter_after_loading(file_of, device):
    """A file holds it under two names. Assigning each to its module would give two, equal only until the next step."""
    path = file_of("")
    save(path, fresh(LMConfig(vocab_size=7), device), None)

    model, _ = load(path, device)

    assert model.head.weight is model.token_embedding.weight, "saw two parameters, should be one"


@claim("checkpoint.vocabulary")
def test_a_checkpoint_carries_the_vocabulary_that_its_ids_mean(file_of):
    """With any other, the model would run as usual and be read as nonsense."""
    model, path = fresh(Seq2SeqConfig(vocab_size=7, width=2, hidden=2), "cpu"), file_of("")

    for tokenizer in (Tokenizer("c你a"), Tokenizer("gfedcba", specials=False)):
        save(path, model, tokenizer)
        assert load(path)[1].tokens == tokenizer.tokens
    with refused("the tokenizer has 16 tokens, but the model 7"):
        save(path, model, Tokenizer())
