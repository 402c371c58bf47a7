"""`minillm.generate`: the textbook's own loop, on a model that is called with less overhead."""

import torch
from torch import Tensor

from ..errors import require_generation
from ..model import decoding
from ..model.lm import DecoderLM
from .shortcuts import shortcut


def generate(
    model: DecoderLM,
    ids: Tensor,
    max_new_tokens: int,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
) -> Tensor:
    """(B, T) prompts -> (B, T + max_new_tokens). Temperature 0 is greedy; otherwise torch's generator samples."""
    require_generation(model, ids, max_new_tokens, temperature, top_k, top_p)
    with decoding.evaluating(model), torch.inference_mode():
        text = decoding.generate(shortcut(model), ids, max_new_tokens, temperature, top_k, top_p)
    return text.clone()  # an ordinary tensor, which the caller may train on
