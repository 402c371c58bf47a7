"""The one door from the textbook to faster ways of computing attention. Each is imported when it is first wanted."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib.util import find_spec
from pkgutil import resolve_name

import torch
from torch import Tensor

from ..errors import require_choice, require_keys

BACKENDS = {
    "auto": "minillm.fast.attention:fastest",
    "formula": "minillm.model.attention:attention",
    "torch": "minillm.fast.attention:fused",
    "tiled": "minillm.fast.attention:tiled",
}
_default = ContextVar("backend", default="auto")
chosen_backend = _default.get


def causal_attention(q: Tensor, k: Tensor, v: Tensor, backend: str = "auto") -> Tensor:
    """Attention on (B, H, T, D). The back ends agree up to rounding."""
    require_keys(q, k, v)
    if torch.compiler.is_compiling():  # a compiler can follow no look-up, and knows torch's own kernel best
        T, S = q.size(-2), k.size(-2)
        visible = None if T == S else q.new_ones(T, S, dtype=torch.bool).tril(S - T)
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, visible, is_causal=visible is None)
    return _load(chosen_backend() if backend == "auto" else backend)(q, k, v)


@cache
def _load(backend: str) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    require_choice("backend", backend, *BACKENDS)
    return resolve_name(BACKENDS[backend if find_spec("minillm.fast") else "formula"])


@contextmanager
def attention_backend(backend: str) -> Iterator[None]:
    """Inside this block, "auto" means `backend`, so no argument has to pass through a model."""
    token = _default.set(backend)
    try:
        yield
    finally:
        _default.reset(token)
