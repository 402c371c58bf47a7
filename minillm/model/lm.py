"""The decoder-only language model.

Axes: B batch, T length, E width, V vocabulary.
"""

import torch
from torch import Tensor, nn

from ..errors import require_ids, require_room
from .attention import KVCache, SelfAttention
from .config import LMConfig


class FeedForward(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.expand = nn.Linear(width, hidden)
        self.output = nn.Linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.output(self.expand(x).relu())  # (B, T, E) -> (B, T, 4E) -> (B, T, E)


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
        """(B, T, E) -> (B, T, E). Each sublayer adds a correction to what is there already."""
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
        require_room(end, self.config.context)
        tokens = self.token_embedding(ids)  # (B, T, E)
        if self.config.positions == "learned":
            position_ids = torch.arange(start, end, device=ids.device).expand_as(ids)  # (B, T)
            positions = self.position_embedding(position_ids)  # (B, T, E)
            x = tokens + positions  # (B, T, E)
        else:
            x = tokens
        for layer, block in enumerate(self.blocks):
            x = block(x, cache[layer] if cache else None)  # (B, T, E)
        logits = self.head(self.final_norm(x))  # (B, T, V)
        return logits
