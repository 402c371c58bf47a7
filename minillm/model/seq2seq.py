"""The GRU encoder and decoder.

Axes: B batch, S source length, G decoding steps, E embedding width, H hidden width, L layers, V vocabulary.
"""

import torch
from torch import Tensor, nn

from ..errors import require_ids
from .config import Seq2SeqConfig


class GRU(nn.RNNBase):
    """nn.GRU with batch_first=True, in a form that torch.compile accepts."""

    def __init__(self, width: int, hidden: int, layers: int) -> None:
        super().__init__("GRU", width, hidden, layers, batch_first=True)

    def forward(self, x: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """(B, S, E) and a state (L, B, H) -> outputs (B, S, H) and the next state."""
        state = x.new_zeros(self.num_layers, x.size(0), self.hidden_size) if state is None else state
        weights = tuple(weight for layer in self.all_weights for weight in layer)
        return torch.gru(x, state, weights, True, self.num_layers, 0.0, self.training, False, self.batch_first)


class Encoder(nn.Module):
    def __init__(self, config: Seq2SeqConfig) -> None:
        super().__init__()
        self.embedding = nn.Embedding(config.vocab_size, config.width)
        self.gru = GRU(config.width, config.hidden, config.layers)

    def forward(self, source: Tensor) -> tuple[Tensor, Tensor]:
        """(B, S) ids -> outputs (B, S, H) and the final state (L, B, H)."""
        require_ids(source, self.embedding.num_embeddings)
        outputs, state = self.gru(self.embedding(source))
        return outputs, state


class Decoder(nn.Module):
    """With `peek`, both the GRU and the output layer also read the encoder's summary, at every step."""

    def __init__(self, config: Seq2SeqConfig) -> None:
        super().__init__()
        self.peek = config.peek
        peeked = config.hidden if config.peek else 0
        self.embedding = nn.Embedding(config.vocab_size, config.width)
        self.gru = GRU(config.width + peeked, config.hidden, config.layers)
        self.head = nn.Linear(config.hidden + peeked, config.vocab_size)

    def forward(self, previous: Tensor, state: Tensor, encoded: Tensor) -> tuple[Tensor, Tensor]:
        """(B, G) previous tokens -> logits (B, G, V) and the next state. `encoded` is the encoder's outputs."""
        require_ids(previous, self.embedding.num_embeddings)
        summary = encoded[:, -1:].expand(-1, previous.size(1), -1)  # (B, G, H)
        gru_input = self._beside(self.embedding(previous), summary)  # (B, G, E + H)
        outputs, state = self.gru(gru_input, state)  # (B, G, H) and (L, B, H)
        head_input = self._beside(outputs, summary)  # (B, G, H + H)
        return self.head(head_input), state  # (B, G, V)

    def _beside(self, x: Tensor, summary: Tensor) -> Tensor:
        return torch.cat([x, summary], dim=-1) if self.peek else x


class Seq2Seq(nn.Module):
    def __init__(self, config: Seq2SeqConfig) -> None:
        super().__init__()
        self.config = config
        self.encoder = Encoder(config)
        self.decoder = Decoder(config)

    def forward(self, source: Tensor, previous: Tensor) -> Tensor:
        """(B, G, V) logits for the token after each of `previous`, which starts with BOS."""
        encoded, state = self.encoder(source)
        logits, _ = self.decoder(previous, state, encoded)
        return logits
