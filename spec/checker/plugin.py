"""Gives the laws their `model`: ours, or the one that `--model=FILE.py:NAME` names."""

import pytest
import torch

import minillm
from minillm.data import Rows, batches, random_tokens
from minillm.limits import InputError
from minillm.metrics import count_labels, summed_loss
from minillm.probe.adapter import Adapter
from minillm.probe.loading import load_target

from .subject import Subject

CHAPTER = "test_11_laws.py"
OURS = dict.fromkeys(["causal", "rows", "past", "prefix", "gradients"], ["lm", "seq2seq"]) | {"source": ["seq2seq"]}
THEIRS = pytest.StashKey[Subject]()


def our_lm(device):
    model = minillm.DecoderLM(minillm.LMConfig()).to(device)

    def cached(ids, cache):
        cache = cache or model.new_cache()
        return model(ids, cache), cache

    def loss(ids, labels):
        return summed_loss(model(ids), labels) / count_labels(labels)

    rows = Rows(random_tokens(18, 22, model.config.vocab_size, seed=0))
    return Adapter(model, loss=loss, batches=batches(rows, 9), cached=cached)


def our_seq2seq(device):
    model = minillm.Seq2Seq(minillm.Seq2SeqConfig()).to(device)
    return Adapter(model, seq2seq=model, context=16)


def pytest_addoption(parser):
    parser.addoption("--model", metavar="FILE.py:NAME", help="run only the laws, on this model instead of ours")


def pytest_configure(config):
    if target := config.getoption("--model"):
        try:
            config.stash[THEIRS] = Subject(load_target(target))
        except InputError as error:
            raise pytest.UsageError(str(error)) from None


def pytest_report_header(config):
    return f"inferred: {config.stash[THEIRS].profile}" if THEIRS in config.stash else []


def pytest_ignore_collect(collection_path, config):
    return True if THEIRS in config.stash and collection_path.is_file() and collection_path.name != CHAPTER else None


def pytest_collection_modifyitems(config, items):
    """A path that is named is collected whatever we ignore, and its tests would pass on our model, not the reader's."""
    if THEIRS in config.stash:
        others = [item for item in items if item.path.name != CHAPTER]
        if len(others) == len(items):
            raise pytest.UsageError(f"--model runs only the laws, and none was selected: run spec or spec/{CHAPTER}")
        config.hook.pytest_deselected(items=others)
        items[:] = [item for item in items if item.path.name == CHAPTER]


def pytest_generate_tests(metafunc):
    """Each law runs on those of our models to which it applies, so that none is skipped."""
    if metafunc.definition.path.name == CHAPTER and THEIRS not in metafunc.config.stash:
        metafunc.parametrize("model", OURS.get(metafunc.function.law, ["lm"]), indirect=True)


@pytest.fixture(scope="session")
def subjects(device):
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return {"lm": Subject(our_lm(device)), "seq2seq": Subject(our_seq2seq(device))}


@pytest.fixture
def model(request):
    if THEIRS in request.config.stash:
        return request.config.stash[THEIRS]
    return request.getfixturevalue("subjects")[request.param]
