"""The written formula, torch's fused kernel, ONNX Runtime's two, and what `causal_attention` does by default."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from minillm import causal_attention

from .peers import onnx_attention

pytestmark = pytest.mark.benchmark(max_time=0.15, min_rounds=3)

RUNNERS = {
    "formula": partial(causal_attention, backend="formula"),
    "torch": partial(F.scaled_dot_product_attention, is_causal=True),
    "minillm": causal_attention,
}
BATCH_AND_HEADS = {22: (9, 4), 64: (12, 4), 256: (4, 4), 1024: (1, 4), 4096: (1, 2)}  # for each length
SHAPES = [(B, H, T, D) for T, (B, H) in BATCH_AND_HEADS.items() for D in (8, 32, 128)]
SHAPES += [(1, 1, 2048, 64)]  # one long head


def inputs_of(shape, device):
    """q, k, v and a gradient, as the model lays them out; and the operations of two products below the diagonal."""
    B, H, T, D = shape
    return *torch.randn(4, B, T, H, D, device=device).transpose(2, 3), 2 * B * H * T * (T + 1) * D


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("work", ["forward", "forward and backward"])
def test_attention(measure, device, work, shape, runner):
    q, k, v, gradient, flops = inputs_of(shape, device)
    attend = partial(RUNNERS[runner], q, k, v)
    if work == "forward":
        measure(attend, work, shape, runner, flops)
    else:  # it has four products more
        inputs = [x.requires_grad_() for x in (q, k, v)]
        measure(lambda: torch.autograd.grad(attend(), inputs, gradient), work, shape, runner, 3 * flops)


@pytest.mark.parametrize("operator", ["Attention", "GroupQueryAttention"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_onnx_runtime(measure, device, shape, operator):
    if device.type != "cpu":
        pytest.skip("only its CPU build is compared")
    q, k, v, _, flops = inputs_of(shape, device)
    attend = onnx_attention(q, k, v, operator)

    torch.testing.assert_close(torch.from_numpy(attend()), RUNNERS["torch"](q, k, v).transpose(1, 2).flatten(2))
    measure(attend, "forward", shape, "ONNX Runtime", flops)
