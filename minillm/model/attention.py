"""Causal multi-head attention.

Axes: B batch, T queries, S keys (T and any cached before them), E width, H heads, D = E / H.
"""

import math

import torch
from torch import Tensor, nn

from .backends import causal_attention


def causal_mask(T: int, S: int | None = None, device: torch.device | None = None) -> Tensor:
    """(T, S): minus infinity where the key comes after the query, else zero. The queries are the last T positions."""
    S = T if S is None else S
    return torch.full((T, S), -math.inf, device=device).triu(S - T + 1)


def split_heads(x: Tensor, heads: int) -> Tensor:
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)  # (B, T, E) -> (B, H, T, D)


def merge_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)  # (B, H, T, D) -> (B, T, E)


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """softmax(q kᵀ / √D + mask) v. `causal_attention` gives the same numbers sooner."""
    scores = q @ k.transpose(-2, -1) / math.sqrt(q.size(-1))  # (B, H, T, S)
    mask = causal_mask(q.size(-2), k.size(-2), q.device)  # (T, S)
    weights = (scores + mask).softmax(dim=-1)  # (B, H, T, S), and each row sums to 1
    return weights.to(v.dtype) @ v  # (B, H, T, D)


def rotate(x: Tensor, start: int = 0) -> Tensor:
    """Rotary positions: turns features 2i and 2i + 1 of the token at p by p / 1000^(2i / D) radians.

    The product of a turned query and a turned key then depends on how far apart they are, not on where.
    """
    T, D = x.shape[-2:]
    points = x.to(torch.promote_types(x.dtype, torch.float32)).unflatten(-1, (-1, 2))  # (B, H, T, D / 2, 2)
    speeds = 1000 ** -(torch.arange(0, D, 2, dtype=points.dtype, device=x.device) / D)  # (D / 2,)
    angles = torch.arange(start, start + T, device=x.device)[:, None] * speeds  # (T, D / 2)
    turned = torch.view_as_complex(points) * torch.complex(angles.cos(), angles.sin())  # (B, H, T, D / 2)
    return torch.view_as_real(turned).flatten(-2).to(x.dtype)  # (B, H, T, D)


class KVCache:
    """The keys and values that one layer has seen so far."""

    length = 0
    k: Tensor
    v: Tensor

    def extend(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        if self.length:
            k = torch.cat([self.k, k], dim=2)  # (B, H, S, D)
            v = torch.cat([self.v, v], dim=2)  # (B, H, S, D)
        self.k, self.v, self.length = k, v, k.size(2)
        return k, v


class SelfAttention(nn.Module):
    def __init__(self, width: int, heads: int, rotary: bool = False) -> None:
        super().__init__()
        self.heads, self.rotary = heads, rotary
        self.query = nn.Linear(width, width, bias=False)
        self.key = nn.Linear(width, width, bias=False)
        self.value = nn.Linear(width, width, bias=False)
        self.output = nn.Linear(width, width, bias=False)

    def forward(self, x: Tensor, cache: KVCache | None = None) -> Tensor:
        q = split_heads(self.query(x), self.heads)  # (B, H, T, D)
        k = split_heads(self.key(x), self.heads)  # (B, H, T, D)
        v = split_heads(self.value(x), self.heads)  # (B, H, T, D)
        if self.rotary:
            start = cache.length if cache else 0
            q, k = rotate(q, start), rotate(k, start)
        if cache:
            k, v = cache.extend(k, v)  # (B, H, S, D)
        attended = causal_attention(q, k, v)  # (B, H, T, D)
        concatenated = merge_heads(attended)  # (B, T, E)
        return self.output(concatenated)  # (B, T, E)
