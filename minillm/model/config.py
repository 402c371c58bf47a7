"""The sizes and choices of both models. What is impossible is refused here, before anything is built."""

from dataclasses import dataclass

from ..errors import MAX_LAYERS, MAX_LENGTH, MAX_PARAMETERS, InputError, require_choice, require_sizes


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
        require_choice("norm", self.norm, "post", "pre")
        require_choice("positions", self.positions, "learned", "rotary")
        require_choice("init", self.init, "small", "tutorial")
        if self.width % self.heads:
            raise InputError(f"width {self.width} cannot be divided among {self.heads} heads")
        if not 0 <= self.dropout < 1:
            raise InputError(f"dropout must be at least 0 and less than 1, not {self.dropout}")
        if self.positions == "rotary" and self.width // self.heads % 2:
            raise InputError(f"rotary positions need an even head size, not {self.width // self.heads}")

    @property
    def hidden_width(self) -> int:
        return 4 * self.width if self.hidden is None else self.hidden


@dataclass(frozen=True)
class Seq2SeqConfig:
    """The defaults are the peek tutorial's. A vocabulary ends in PAD, UNK, BOS and EOS."""

    vocab_size: int = 16
    width: int = 128  # E
    hidden: int = 128  # H
    layers: int = 1
    peek: bool = True
    # The encoder reads padding too, so the layout of a pair belongs to a trained model. data/layout.py explains it.
    source_length: int = 7
    target_length: int = 4
    reverse_source: bool = True
    reverse_target: bool = False
    equals_in_source: bool = False
    spaces_matter: bool = True
    usual_length: int | None = None

    def __post_init__(self) -> None:
        require_sizes(MAX_LENGTH, vocab_size=self.vocab_size, width=self.width, hidden=self.hidden)
        require_sizes(MAX_LENGTH, source_length=self.source_length, target_length=self.target_length)
        require_sizes(MAX_LAYERS, layers=self.layers)
        per_width = self.vocab_size + 6 * self.hidden * self.layers
        require_sizes(MAX_PARAMETERS, parameters=2 * per_width * max(self.width, self.hidden))
        if self.vocab_size <= 4:
            raise InputError(f"vocab_size {self.vocab_size} leaves no room beside the four special tokens")

    @property
    def pad_id(self) -> int:
        return self.vocab_size - 4

    @property
    def bos_id(self) -> int:
        return self.vocab_size - 2
