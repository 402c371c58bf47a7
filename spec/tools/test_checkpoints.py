"""Checkpoints: what is saved comes back the same, or is refused."""

from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import pytest
import torch
from hypothesis import example, settings
from hypothesis import strategies as st
from torch import nn

from minillm import DecoderLM, InputError, LMConfig, Seq2SeqConfig, Tokenizer, load, save
from minillm.jobs import checkpoint
from minillm.model.lm import Block

from ..support.drawing import given
from ..support.expect import assert_equal, refused
from ..support.ledger import claim
from ..support.strategies import fresh, lm_configs, random_inputs, scrambled, seq2seq_configs
from .commands import STORED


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


def test_a_run_of_format_1_counts_as_finished_and_a_later_one_says_whether_it_is(tmp_path):
    old = checkpoint.read(STORED / "lm-1.pt")
    (tmp_path / "new.pt").write_bytes(replace(old, training=replace(old.training, finished=False)).as_bytes())

    new = checkpoint.read(tmp_path / "new.pt")

    assert (old.training.finished, new.training.finished, new.training.recipe_name) == (True, False, "fast")


@pytest.mark.parametrize("step", ["torch.load", "minillm.jobs.checkpoint.from_contents"])
@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("CUDA out of memory"), RuntimeError("std::bad_alloc")])
def test_a_lack_of_memory_is_not_blamed_on_the_checkpoint(step, error, monkeypatch):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(step, fail)

    with pytest.raises(type(error)):
        load(STORED / "lm-1.pt")


CONFIG = LMConfig(vocab_size=7, layers=2)


class Doubled(DecoderLM):
    def forward(self, ids):
        return 2 * super().forward(ids) if ids.size(1) > 9 else super().forward(ids)


CHANGES = {
    "a new output layer": lambda model: setattr(model, "head", nn.Linear(16, 7)),
    "an equal but untied one": lambda model: setattr(model.head, "weight", nn.Parameter(model.head.weight.clone())),
    "a block more": lambda model: model.blocks.append(Block(CONFIG)),
    "a block fewer": lambda model: model.blocks.pop(1),
    "one block twice": lambda model: model.blocks.__setitem__(1, model.blocks[0]),
    "another number of heads": lambda model: setattr(model.blocks[0].attention, "heads", 2),
    "another rate of dropout": lambda model: setattr(model.blocks[0].dropout, "p", 0.5),
    "another last norm": lambda model: setattr(model, "final_norm", nn.Tanh()),
    "a subclass's forward": lambda model: setattr(model, "__class__", Doubled),
    "a hook": lambda model: model.head.register_forward_hook(lambda _, __, logits: logits + 1),
    "mixed precisions": lambda model: model.blocks[1].double(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_model_that_its_config_no_longer_describes_is_refused_and_the_old_file_stays(change, folder):
    model = DecoderLM(CONFIG)
    save("m.pt", model, None)
    before = Path("m.pt").read_bytes()
    CHANGES[change](model)

    with pytest.raises(InputError, match="would not load as it is"):
        save("m.pt", model, None)
    assert Path("m.pt").read_bytes() == before


def test_a_wrapper_that_does_something_is_refused(folder):
    with pytest.raises(InputError, match="not a Sequential"):
        save("m.pt", nn.Sequential(DecoderLM(CONFIG), nn.Softmax(-1)), None)


def test_changes_that_leave_it_the_same_model_are_no_obstacle(folder, device):
    class Named(DecoderLM):
        def name(self):
            return "mine"

    model, ids = Named(CONFIG).to(device).requires_grad_(False), torch.tensor([[1, 2, 3]], device=device)
    model.epoch = 3
    model.head.register_forward_hook(lambda *_: None)

    save("m.pt", model, None)

    assert model.training
    assert load("m.pt", device)[0](ids).equal(model.eval()(ids))
