"""The GRU encoder and decoder.

Axes: B batch, S source length, G decoding steps, E embedding width, H hidden width, L layers, V vocabulary.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .limits import MAX_LAYERS, MAX_LENGTH, MAX_PARAMETERS, InputError, require_ids, require_sizes
from .tokenizer import BOS, PAD, SPECIALS


@dataclass(frozen=True)
class Seq2SeqConfig:
    """The defaults are the peek tutorial's."""

    vocab_size: int = 16
    width: int = 128  # E
    hidden: int = 128  # H
    layers: int = 1
    peek: bool = True
    # The encoder reads padding too, so how the text is laid out is part of a trained model.
    source_length: int = 7
    target_length: int = 4
    reverse_source: bool = True
    reverse_target: bool = False
    equals_in_source: bool = False  # if not, a question typed as "1+1=" is read as "1+1"
    spaces_matter: bool = True  # if not, "1 + 1" is read as "1+1"
    usual_length: int | None = None  # a question that fits it is padded to this, and not to `source_length`

    def __post_init__(self) -> None:
        require_sizes(MAX_LENGTH, vocab_size=self.vocab_size, width=self.width, hidden=self.hidden)
        require_sizes(MAX_LENGTH, source_length=self.source_length, target_length=self.target_length)
        require_sizes(MAX_LAYERS, layers=self.layers)
        per_width = self.vocab_size + 6 * self.hidden * self.layers
        require_sizes(MAX_PARAMETERS, parameters=2 * per_width * max(self.width, self.hidden))
        if self.vocab_size <= len(SPECIALS):
            raise InputError(f"vocab_size {self.vocab_size} leaves no room beside the four special tokens")

    @property
    def pad_id(self) -> int:
        return self.vocab_size + PAD

    @property
    def bos_id(self) -> int:
        return self.vocab_size + BOS


class Encoder(nn.Module):
    def __init__(self, config: Seq2SeqConfig) -> None:
        super().__init__()
        self.embedding = nn.Embedding(config.vocab_size, config.width)
        self.gru = nn.GRU(config.width, config.hidden, config.layers, batch_first=True)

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
        self.gru = nn.GRU(config.width + peeked, config.hidden, config.layers, batch_first=True)
        self.head = nn.Linear(config.hidden + peeked, config.vocab_size)

    def forward(self, previous: Tensor, state: Tensor, encoded: Tensor) -> tuple[Tensor, Tensor]:
        """(B, G) previous tokens -> logits (B, G, V) and the next state. `encoded` is the encoder's outputs."""
        require_ids(previous, self.embedding.num_embeddings)
        summary = encoded[:, -1:].expand(-1, previous.size(1), -1)  # (B, G, H)
        gru_input = self._beside(self.embedding(previous), summary)  # (B, G, E + H)
        outputs, state = self.gru(gru_input, state)
        head_input = self._beside(outputs, summary)  # (B, G, H + H)
        return self.head(head_input), state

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
