"""Training settings, as data."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Recipe:
    batch: int
    rate: float  # Adam's
    model: dict[str, Any] = field(default_factory=dict)  # where the model's config differs from its defaults
    betas: tuple[float, float] = (0.9, 0.999)
    muon_rate: float = 0.0  # for the hidden matrices; 0 leaves them to Adam
    momentum: float = 0.95
    decay: float = 0.0
    epochs: int | None = None  # so many at a constant rate; None runs until the held-out loss stops improving
    steps: int | None = None  # exactly so many, whatever `epochs` says


RECIPES = {
    "tutorial": {
        "lm": Recipe(batch=9, rate=1e-3, epochs=5, model={"init": "tutorial"}),
        "seq2seq": Recipe(batch=50, rate=1e-3, epochs=12),
    },
}
