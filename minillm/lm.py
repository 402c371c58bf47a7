"""The decoder-only language model.

Axes: B batch, T length, E width, V vocabulary.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .attention import KVCache, SelfAttention
from .limits import MAX_LAYERS, MAX_LENGTH, MAX_PARAMETERS, InputError, require_choice, require_ids, require_sizes


@dataclass(frozen=True)
class LMConfig:
    """The defaults are the decoder tutorial's sizes."""

    vocab_size: int = 1000
    width: int = 16
    heads: int = 4
    layers: int = 3
    context: int = 50
    hidden: int | None = None  # width of the feed-forward network; None is four times `width`
    dropout: float = 0.1
    norm: str = "post"  # "post" normalises each residual sum, "pre" each sublayer's input
    positions: str = "learned"  # "learned" adds a vector to each token, "rotary" turns the queries and keys
    init: str = "small"  # "small" starts near a loss of ln V, "tutorial" keeps torch's unit-variance tables

    def __post_init__(self) -> None:
        require_sizes(MAX_LENGTH, vocab_size=self.vocab_size, width=self.width, heads=self.heads, context=self.context)
        require_sizes(MAX_LENGTH, hidden=self.hidden_width)
        require_sizes(MAX_LAYERS, layers=self.layers)
        rows = self.vocab_size + self.context + self.layers * (4 * self.width + 2 * self.hidden_width)
        require_sizes(MAX_PARAMETERS, parameters=rows * self.width)
        if self.width % self.heads:
            raise InputError(f"width {self.width} cannot be divided among {self.heads} heads")
        if not 0 <= self.dropout < 1:
            raise InputError(f"dropout must be at least 0 and less than 1, not {self.dropout}")
        require_choice("norm", self.norm, "post", "pre")
        require_choice("positions", self.positions, "learned", "rotary")
        require_choice("init", self.init, "small", "tutorial")
        if self.positions == "rotary" and self.width // self.heads % 2:
            raise InputError(f"rotary positions need an even head size, not {self.width // self.heads}")

    @property
    def hidden_width(self) -> int:
        return 4 * self.width if self.hidden is None else self.hidden


class FeedForward(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.expand = nn.Linear(width, hidden)
        self.output = nn.Linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.output(self.expand(x).relu())


class Block(nn.Module):
    def __init__(self, config: LMConfig) -> None:
        super().__init__()
        self.pre_norm = config.norm == "pre"
        self.attention = SelfAttention(config.width, config.heads, rotary=config.positions == "rotary")
        self.attention_norm = nn.LayerNorm(config.width)
        self.feed_forward = FeedForward(config.width, config.hidden_width)
        self.feed_forward_norm = nn.LayerNorm(config.width)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, cache: KVCache | None = None) -> Tensor:
        if self.pre_norm:
            x = x + self.dropout(self.attention(self.attention_norm(x), cache))
            return x + self.dropout(self.feed_forward(self.feed_forward_norm(x)))
        x = self.attention_norm(x + self.dropout(self.attention(x, cache)))
        return self.feed_forward_norm(x + self.dropout(self.feed_forward(x)))


class DecoderLM(nn.Module):
    def __init__(self, config: LMConfig) -> None:
        super().__init__()
        self.config = config
        self.token_embedding = nn.Embedding(config.vocab_size, config.width)
        if config.positions == "learned":
            self.position_embedding = nn.Embedding(config.context, config.width)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        # Pre-norm leaves the last residual sum unnormalised.
        self.final_norm = nn.LayerNorm(config.width) if config.norm == "pre" else nn.Identity()
        self.head = nn.Linear(config.width, config.vocab_size)
        self.head.weight = self.token_embedding.weight
        if config.init == "small":
            # Through the tie a token scores itself up to E times the table's scale, so that scale is 1 / E.
            for table in self.children():
                if isinstance(table, nn.Embedding):
                    nn.init.normal_(table.weight, std=0.5 / config.width)
            nn.init.zeros_(self.head.bias)

    def new_cache(self) -> list[KVCache]:
        return [KVCache() for _ in self.blocks]

    def forward(self, ids: Tensor, cache: list[KVCache] | None = None) -> Tensor:
        """(B, T) ids -> (B, T, V) logits. With a cache, `ids` follow the tokens that it has already seen."""
        require_ids(ids, self.config.vocab_size)
        start = cache[0].length if cache else 0
        end = start + ids.size(1)
        if end > self.config.context:
            raise InputError(f"{end} tokens do not fit a context of {self.config.context}")
        tokens = self.token_embedding(ids)  # (B, T, E)
        if self.config.positions == "learned":
            position_ids = torch.arange(start, end, device=ids.device).expand_as(ids)
            positions = self.position_embedding(position_ids)  # (B, T, E)
            x = tokens + positions
        else:
            x = tokens
        for layer, block in enumerate(self.blocks):
            x = block(x, cache[layer] if cache else None)
        logits = self.head(self.final_norm(x))
        return logits
