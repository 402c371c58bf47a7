"""Making a model write, a token at a time. Axes: B batch, T prompt length, V vocabulary, G decoding steps."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import require_generation
from .lm import DecoderLM
from .seq2seq import Seq2Seq


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """No dropout and no gradients inside; afterwards every module is in the mode that it was in."""
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        with torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training


def next_token_probabilities(logits: Tensor, temperature: float, top_k: int | None, top_p: float | None) -> Tensor:
    """(B, V): the k likeliest tokens, then the fewest of those that hold a share p of their probability."""
    ranked, order = logits.cpu().double().sort(dim=-1, descending=True, stable=True)  # some GPUs lack float64
    ranked = (ranked - ranked[:, :1]) / temperature  # subtracting first keeps a tiny temperature finite
    if top_k is not None:
        ranked[:, top_k:] = -math.inf
    if top_p is not None:
        probabilities = ranked.softmax(dim=-1)
        ranked[probabilities.cumsum(dim=-1) - probabilities >= top_p] = -math.inf
    return torch.empty_like(ranked).scatter(-1, order, ranked.softmax(dim=-1))


def generate(
    model: DecoderLM, ids: Tensor, max_new_tokens: int,
    temperature: float = 0.0, top_k: int | None = None, top_p: float | None = None,
) -> Tensor:  # fmt: skip
    """(B, T) prompts -> (B, T + max_new_tokens). Temperature 0 is greedy; otherwise torch's generator samples."""
    require_generation(model, ids, max_new_tokens, temperature, top_k, top_p)
    text = F.pad(ids, (0, max_new_tokens)).to(model.token_embedding.weight.device)
    context, cache = model.config.context, model.new_cache()
    with evaluating(model):
        for end in range(ids.size(1), text.size(1)):
            if end <= context:
                logits = model(text[:, cache[0].length : end], cache)[:, -1]  # (B, V)
            else:  # sliding the window moves every position, so nothing cached still holds
                logits = model(text[:, end - context : end])[:, -1]  # (B, V)
            if temperature == 0:
                text[:, end] = logits.argmax(dim=-1)
            else:
                text[:, end] = next_token_probabilities(logits, temperature, top_k, top_p).multinomial(1)[:, 0]
    return text


def free_run(model: Seq2Seq, source: Tensor, steps: int | None = None) -> Tensor:
    """(B, S) -> (B, G) ids. Each step is fed the best token of the step before; after a row's first PAD, all is PAD."""
    pad, steps = model.config.pad_id, steps or model.config.target_length
    tokens = [torch.full_like(source[:, :1], model.config.bos_id)]
    with evaluating(model):
        encoded, state = model.encoder(source)
        while len(tokens) <= steps and not (tokens[-1] == pad).all():
            logits, state = model.decoder(tokens[-1], state, encoded)  # (B, 1, V)
            tokens.append(logits.argmax(dim=-1).masked_fill(tokens[-1] == pad, pad))
    return F.pad(torch.cat(tokens[1:], dim=1), (0, steps + 1 - len(tokens)), value=pad)
