"""`minillm.generate`: the textbook's own loop, on a stand-in that replays the model's `forward`."""

from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from ..errors import require_generation
from ..model import attention, decoding, lm
from ..model.backends import chosen_backend
from .loading import Unreadable, kernel, suits_processor, unobserved

KNOWN = {lm.DecoderLM, lm.Block, lm.FeedForward, attention.SelfAttention}  # another could do things that no tape shows
KNOWN |= {nn.ModuleList, nn.Embedding, nn.Linear, nn.LayerNorm, nn.Dropout, nn.Identity}
SETTINGS = {bool, int, float, tuple}
SMALL, AT_ONCE = 8_000_000, 64  # floats in a stand-in that is kept for the next call; tokens between looks for Ctrl-C
_spare: dict[bool, tuple[list, Any]] = {}  # recording takes longer than a small model's whole text


def generate(
    model: lm.DecoderLM, ids: Tensor, max_new_tokens: int,
    temperature: float = 0.0, top_k: int | None = None, top_p: float | None = None,
) -> Tensor:  # fmt: skip
    """(B, T) prompts -> (B, T + max_new_tokens). Temperature 0 is greedy; otherwise torch's generator samples."""
    require_generation(model, ids, max_new_tokens, temperature, top_k, top_p)
    (B, T), context, last = ids.shape, model.config.context, ids.size(1) + max(0, max_new_tokens - 1)
    E, L, V = model.config.width, model.config.layers, model.config.vocab_size
    is_small = E * (L * (2 * B * context + 12 * E) + V) < SMALL
    sizes = (B, context, context) if is_small or last > context else (B, T, last)
    key = [sizes, model.config, _state(model)]
    spare_key, spare = _spare.pop(True, (None, None))  # so that no two threads share it
    quick: Any = spare if key == spare_key else replayed(model, *sizes)
    if quick is not model:
        quick.model, cache = model, quick.new_cache()
        greedy = max(0, min(max_new_tokens, context + 1 - T)) if temperature == 0 else 0
        text = F.pad(ids.cpu().long(), (0, greedy)).contiguous()
        for end in range(T, T + greedy, AT_ONCE):
            quick(text[:, quick.length : end], cache, writes=min(AT_ONCE, T + greedy - end))
        ids, max_new_tokens = text.to(ids.dtype), max_new_tokens - greedy
    if max_new_tokens or quick is model:
        ids = decoding.generate(quick, ids, max_new_tokens, temperature, top_k, top_p)
    if is_small and quick is not model:
        _spare[True] = key, quick
    return ids


def replayed(model: Any, B: int, longest: int, room: int = 0) -> Any:
    """A `Replay` of the model's evaluation, for as long as its `_state` lasts; or else the model itself."""
    with suppress(Unreadable):
        if _state(model) and suits_processor() and kernel("replay"):
            with decoding.evaluating(model):
                return kernel("replay").Replay(model, B, longest, room)
    return model


def _state(model: nn.Module) -> list | None:
    """All that a recording depends on. The weights' values are not: it reads them afresh. None if it cannot be made."""
    modules, weights, found = [model], list[Any](), [torch.get_num_threads(), *map(id, vars(attention).values())]
    for module in modules:
        own = vars(module) if type(module) in KNOWN else None
        if not own or own["_forward_hooks"] or own["_forward_pre_hooks"] or "forward" in own:
            return None
        modules += own["_modules"].values()
        weights += [weight for weight in own["_parameters"].values() if weight is not None]
        found += id(type(module).forward), *own["_modules"], *[x for x in own.values() if type(x) in SETTINGS]
    is_watched = _global_forward_hooks or _global_forward_pre_hooks or torch.is_autocast_enabled("cpu")
    if is_watched or chosen_backend() not in ("auto", "tiled") or not unobserved(*weights):
        return None
    return found + [(weight.data_ptr(), weight.shape, weight.stride()) for weight in weights]
