"""Greedy generation against transformers' cached GPT-2 of the same size. Random weights take as long as any."""

from functools import partial

import pytest
import torch

import minillm

pytestmark = pytest.mark.benchmark(max_time=0.3, min_rounds=3)

VOCABULARY, CONTEXT, PROMPT = 1000, 256, 5
MODELS = [(3, 4, 16, 45), (4, 4, 64, 120), (4, 4, 128, 240), (4, 8, 256, 120), (6, 6, 384, 240)]


def ours(layers, heads, width, ids, new_tokens):
    config = minillm.LMConfig(vocab_size=VOCABULARY, width=width, heads=heads, layers=layers, context=CONTEXT)
    return partial(minillm.generate, minillm.DecoderLM(config).to(ids.device), ids, new_tokens)


def gpt2(layers, heads, width, ids, new_tokens):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": VOCABULARY, "n_embd": width, "n_head": heads, "n_layer": layers, "n_positions": CONTEXT}
    config = transformers.GPT2Config(**sizes, bos_token_id=None, eos_token_id=None)  # so that it never stops early
    model = transformers.GPT2LMHeadModel(config).to(ids.device).eval()
    return partial(model.generate, ids, attention_mask=torch.ones_like(ids), max_new_tokens=new_tokens, do_sample=False)


RUNNERS = {"GPT-2": gpt2, "minillm": ours}


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("batch", [1, 8])
@pytest.mark.parametrize("layers, heads, width, new_tokens", MODELS)
def test_generation(measure, device, layers, heads, width, new_tokens, batch, runner):
    ids = torch.randint(VOCABULARY, (batch, PROMPT), device=device)
    generate = RUNNERS[runner](layers, heads, width, ids, new_tokens)
    flops = 2 * batch * new_tokens * width * (12 * layers * width + VOCABULARY)  # of the linear layers

    assert generate().shape == (batch, PROMPT + new_tokens)
    measure(generate, "generation", (layers, heads, width, new_tokens, batch), runner, flops)
