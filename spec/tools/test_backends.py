"""Choosing how attention is computed, and compiling the models."""

import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import minillm
from minillm import LMConfig, Seq2SeqConfig, causal_attention
from minillm.model.backends import attention_backend

from ..support.expect import assert_close, assert_equal, refused
from ..support.ledger import claim
from ..support.strategies import random_inputs, scrambled
from ..test_04_attention import attention_by_loop, queries_keys_values


@claim("attn.backend-choice")
def test_a_back_end_is_chosen_by_argument_or_for_a_block_of_code():
    """If the choice were ignored, this chapter would test one back end four times. Only "tiled" refuses float64."""
    q, k, v = (x.double() for x in queries_keys_values(1, 1, 3, 2, "cpu"))

    with attention_backend("tiled"):
        with refused("the tiled back end takes"):
            causal_attention(q, k, v)
        assert_close(causal_attention(q, k, v, "formula"), attention_by_loop(q, k, v))
    assert_close(causal_attention(q, k, v), attention_by_loop(q, k, v))
    with refused("backend must be auto, formula, torch or tiled, not 'flash'"):
        causal_attention(q, k, v, "flash")


def test_attention_needs_a_key_and_a_value_for_each_query():
    for lengths in [(3, 2, 2), (2, 2, 3)]:
        with refused("attention needs a key and a value for each query, not 2 and"):
            causal_attention(*(torch.zeros(1, 1, length, 2) for length in lengths))


@claim("attn.auto")
def test_auto_is_our_kernel_on_a_processor_that_suits_it_and_otherwise_torchs(device):
    """Each kernel rounds in its own way, so equality to the last bit tells which one ran."""
    q, k, v = queries_keys_values(2, 4, 128, 16, device)
    fused = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    is_suited = (
        device.type == "cpu" and find_spec("numba") and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    )

    assert_equal(causal_attention(q, k, v, "torch"), fused)
    assert causal_attention(q, k, v).equal(fused) == (not is_suited)


@pytest.mark.parametrize("cached", [0, 2])
def test_a_compiler_is_handed_the_same_attention(cached, device, monkeypatch):
    q, k, v = queries_keys_values(2, 3, 4, 5, device, cached)
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)

    assert_close(causal_attention(q, k, v), attention_by_loop(q, k, v))


@pytest.mark.slow
@pytest.mark.parametrize("config", [LMConfig(), LMConfig(norm="pre", positions="rotary"), Seq2SeqConfig(layers=2)])
def test_both_models_export_and_compile_as_one_graph(config):
    model = scrambled(config, "cpu")
    example, other = random_inputs(model, 2, 3), random_inputs(model, 2, 3)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")

    assert_close(torch.export.export(model, tuple(example)).module()(*other), model(*other))
    for inputs in (example, random_inputs(model, 4, 5)):
        assert_close(compiled(*inputs), model(*inputs))


@pytest.mark.slow
def test_the_textbook_runs_without_the_folder_for_speed(tmp_path):
    shutil.copytree(Path(minillm.__file__).parent, tmp_path / "minillm", ignore=lambda *_: ["fast", "__pycache__"])
    script = """if True:
        import sys, torch, minillm
        sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in repr(finder)]
        from minillm.model.decoding import generate
        print(list(generate(minillm.DecoderLM(minillm.LMConfig()), torch.tensor([[1]]), 30).shape))
    """

    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)

    assert done.stdout == "[1, 31]\n", done.stderr
