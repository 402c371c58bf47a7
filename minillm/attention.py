"""Causal multi-head attention.

Axes: B batch, T queries, S keys (T and any cached before them), E width, H heads, D = E / H.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .kernel import tiled_attention, tiled_if_faster
from .limits import InputError

_default_backend = ContextVar("backend", default="auto")


def causal_mask(T: int, S: int, device: torch.device | None = None) -> Tensor:
    """(T, S): minus infinity where the key comes after the query, else zero. The queries are the last T positions."""
    return torch.full((T, S), -math.inf, device=device).triu(S - T + 1)


def split_heads(x: Tensor, heads: int) -> Tensor:
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)  # (B, T, E) -> (B, H, T, D)


def merge_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)  # (B, H, T, D) -> (B, T, E)


def rotate(x: Tensor, start: int = 0) -> Tensor:
    """Rotary positions: turns features 2i and 2i + 1 of the token at p by p / 1000^(2i / D) radians.

    The product of a turned query and a turned key then depends on how far apart they are, not on where.
    """
    T, D = x.shape[-2:]
    pairs = x.to(torch.promote_types(x.dtype, torch.float32)).unflatten(-1, (-1, 2))
    speeds = 1000 ** -(torch.arange(0, D, 2, dtype=pairs.dtype, device=x.device) / D)
    angles = torch.arange(start, start + T, device=x.device)[:, None] * speeds  # (T, D / 2)
    turned = torch.view_as_complex(pairs) * torch.complex(angles.cos(), angles.sin())
    return torch.view_as_real(turned).flatten(-2).to(x.dtype)


def attention_weights(q: Tensor, k: Tensor) -> Tensor:
    """(B, H, T, S): how much each query takes from each key."""
    scores = q @ k.transpose(-2, -1) / math.sqrt(q.size(-1))
    mask = causal_mask(q.size(-2), k.size(-2), q.device)
    weights = (scores + mask).softmax(dim=-1)
    return weights.to(q.dtype)


def causal_attention(q: Tensor, k: Tensor, v: Tensor, backend: str = "auto") -> Tensor:
    """softmax(q kᵀ / √D + mask) v, for q of shape (B, H, T, D). The back ends agree, up to rounding."""
    if not q.size(-2) <= k.size(-2) == v.size(-2):
        lengths = f"{q.size(-2)} queries, {k.size(-2)} keys and {v.size(-2)} values"
        raise InputError(f"attention needs a key and a value for each query, but got {lengths}")
    if backend == "auto":
        backend = _default_backend.get()
    if backend == "formula":
        return attention_weights(q, k) @ v
    if backend == "tiled":
        return tiled_attention(q, k, v)
    if backend == "auto" and (attended := tiled_if_faster(q, k, v)) is not None:
        return attended
    if backend not in ("torch", "auto"):
        raise InputError(f"backend must be auto, formula, torch or tiled, not {backend!r}")
    return fused_attention(q, k, v)


def fused_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """torch's kernel, kept away from three cases that it gets wrong."""
    T, S = q.size(-2), k.size(-2)
    if 1 in q.stride()[:-1]:  # it scrambles the output of queries that overlap in memory
        q = q.contiguous()
    # is_causal takes the queries for the first T positions, which is wrong after a cache.
    # With fewer keys than a vector register holds, and no mask, NaN comes out as 0.
    if 1 < T < S or (S < 16 and q.is_cpu):
        return F.scaled_dot_product_attention(q, k, v, causal_mask(T, S, q.device).to(q.dtype))
    return F.scaled_dot_product_attention(q, k, v, is_causal=T == S)


@contextmanager
def attention_backend(backend: str) -> Iterator[None]:
    """Inside this block, "auto" means `backend`, so no argument has to pass through a model."""
    token = _default_backend.set(backend)
    try:
        yield
    finally:
        _default_backend.reset(token)


class KVCache:
    """The keys and values that one layer has seen so far."""

    def __init__(self) -> None:
        self.length = 0

    def extend(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        start, end = self.length, self.length + k.size(2)
        if start == 0:
            self.k, self.v = k[:, :, :0], v[:, :, :0]
        # Spare room saves copying the past at every step, but autograd needs a new tensor each time.
        if end > self.k.size(2) or torch.is_grad_enabled():
            self.k, self.v = (F.pad(x[:, :, :start], (0, 0, 0, 2 * end - start)) for x in (self.k, self.v))
        self.k[:, :, start:end], self.v[:, :, start:end] = k, v
        self.length = end
        return self.k[:, :, :end], self.v[:, :, :end]


class SelfAttention(nn.Module):
    def __init__(self, width: int, heads: int, rotary: bool = False) -> None:
        super().__init__()
        self.heads, self.rotary = heads, rotary
        self.query = nn.Linear(width, width, bias=False)
        self.key = nn.Linear(width, width, bias=False)
        self.value = nn.Linear(width, width, bias=False)
        self.output = nn.Linear(width, width, bias=False)

    def forward(self, x: Tensor, cache: KVCache | None = None) -> Tensor:
        q = split_heads(self.query(x), self.heads)
        k = split_heads(self.key(x), self.heads)
        v = split_heads(self.value(x), self.heads)
        if self.rotary:
            start = cache.length if cache else 0
            q, k = rotate(q, start), rotate(k, start)
        if cache is not None:
            k, v = cache.extend(k, v)
        attended = causal_attention(q, k, v)  # (B, H, T, D)
        concatenated = merge_heads(attended)  # (B, T, E)
        return self.output(concatenated)
