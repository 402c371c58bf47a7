"""Gives the laws their models: ours, or the one that `--model=FILE.py:NAME` names."""

import pytest
import torch

import minillm
from minillm.checker.subject import Subject
from minillm.data import Rows, batches, random_tokens
from minillm.metrics import count_labels, summed_loss
from minillm.probe.loading import load_target

CHAPTER = "test_11_laws.py"
THEIRS = pytest.StashKey[Subject]()


def our_lm(device):
    model = minillm.DecoderLM(minillm.LMConfig()).to(device)

    def cached(ids, cache):
        cache = cache or model.new_cache()
        return model(ids, cache), cache

    def loss(ids, labels):
        return summed_loss(model(ids), labels) / count_labels(labels)

    rows = Rows(random_tokens(18, 22, model.config.vocab_size, seed=0))
    return minillm.Adapter(model, loss=loss, batches=batches(rows, 9), cached=cached)


def our_seq2seq(device):
    model = minillm.Seq2Seq(minillm.Seq2SeqConfig()).to(device)
    return minillm.Adapter(model, seq2seq=model, context=16)


@pytest.fixture(scope="session")
def subjects(pytestconfig, device):
    if THEIRS in pytestconfig.stash:
        return [pytestconfig.stash[THEIRS]]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return [Subject(our_lm(device)), Subject(our_seq2seq(device))]


def pytest_addoption(parser):
    parser.addoption("--model", metavar="FILE.py:NAME", help="run only the laws, on this model instead of ours")


def pytest_configure(config):
    if target := config.getoption("--model"):
        try:
            config.stash[THEIRS] = Subject(load_target(target))
        except minillm.InputError as error:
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
