"""Greedy generation against CTranslate2, on the same weights. Random weights take as long as any."""

import json
from functools import partial

import pytest
import torch

import minillm

from .peers import ctranslate2_generation

pytestmark = pytest.mark.benchmark(max_time=0.3, min_rounds=3)

VOCABULARY, CONTEXT, PROMPT = 1000, 256, 5
MODELS = [(3, 4, 16, 45), (4, 4, 64, 120), (4, 4, 128, 240), (4, 8, 256, 120), (6, 6, 384, 240)]


@pytest.mark.parametrize("runner", ["CTranslate2", "CTranslate2 on one thread", "minillm"])
@pytest.mark.parametrize("batch", [1, 8])
@pytest.mark.parametrize("layers, heads, width, new_tokens", MODELS)
def test_generation(measure, device, tmp_path, layers, heads, width, new_tokens, batch, runner):
    torch.manual_seed(0)
    model = minillm.DecoderLM(minillm.LMConfig(VOCABULARY, width, heads, layers, CONTEXT, norm="pre")).to(device)
    ids, size = torch.randint(VOCABULARY, (batch, PROMPT), device=device), (layers, heads, width, new_tokens, batch)
    ours = partial(minillm.generate, model, ids, new_tokens)
    flops = 2 * batch * new_tokens * width * (12 * layers * width + VOCABULARY)  # of the linear layers
    if runner == "minillm":
        return measure(ours, "generation", size, runner, flops)
    start, threads = ours()[:, PROMPT:][:, :10].tolist(), 1 if "one" in runner else torch.get_num_threads()

    with ctranslate2_generation(model.cpu(), ids, new_tokens, threads, tmp_path) as theirs:
        assert [(len(row), row[:10]) for row in json.loads(theirs())] == [(new_tokens, row) for row in start]
        measure(theirs, "generation", size, "CTranslate2", flops)
