"""The written formula, torch's fused kernel, and what `causal_attention` does by default."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from minillm import causal_attention

pytestmark = pytest.mark.benchmark(max_time=0.15, min_rounds=3)

RUNNERS = {
    "formula": partial(causal_attention, backend="formula"),
    "torch": partial(F.scaled_dot_product_attention, is_causal=True),
    "minillm": causal_attention,
}
BATCH_AND_HEADS = {22: (9, 4), 64: (12, 4), 256: (4, 4), 1024: (1, 4), 4096: (1, 2)}  # for each length
SHAPES = [(B, H, T, D) for T, (B, H) in BATCH_AND_HEADS.items() for D in (4, 32, 128)]


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("work", ["forward", "forward and backward"])
def test_attention(measure, device, work, shape, runner):
    B, H, T, D = shape
    q, k, v, gradient = torch.randn(4, B, T, H, D, device=device).transpose(2, 3)  # as the model lays them out
    attend = partial(RUNNERS[runner], q, k, v)
    flops = 2 * B * H * T * (T + 1) * D  # two products, below the diagonal only; the backward pass has four more
    if work == "forward":
        measure(attend, work, shape, runner, flops)
    else:
        inputs = [x.requires_grad_() for x in (q, k, v)]
        measure(lambda: torch.autograd.grad(attend(), inputs, gradient), work, shape, runner, 3 * flops)
