"""Training settings, as data."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Recipe:
    batch: int
    rate: float  # Adam's
    model: dict[str, Any] = field(default_factory=dict)  # where the model's config differs from its defaults
    window: int = 0  # length of a language model's examples; 0 is its whole context
    filler: bool = False  # train on made-up labels (0 after a row, PAD after PAD), as the tutorials do
    betas: tuple[float, float] = (0.9, 0.999)
    muon_rate: float = 0.0  # for the hidden matrices; 0 leaves them to Adam
    momentum: float = 0.9  # Muon's
    decay: float = 0.0  # of Muon's matrices
    bfloat16: bool = False  # for matrix products, on processors that have it
    cool_down: float = 0.0  # the last share of the run, in which the rates fall to nothing
    # A run takes so many steps, or else so many epochs, or else goes on while it improves on held-out data.
    steps: int = 0
    epochs: int = 0
    gain: float = 0.05  # to be improving, a run's second half must cut the held-out loss by this share
    patience: int = 0  # steps before it can be found not to be
    keep_best: bool = False  # end with the weights that did best on held-out data, not with the last
    round: int = 50  # steps between looks at the held-out data, at first; fewer if two epochs are shorter
    cools_at: float = 0.9  # the held-out exact match at which a run first cools down
    shortest: int = 500  # steps of a run that ends in that way
    architecture: str = "gru"  # of a model for pairs; or "transformer"


_FAST: dict[str, Any] = {"betas": (0.9, 0.99), "bfloat16": True, "keep_best": True}
_FAST_LM = {"width": 128, "hidden": 256, "layers": 2, "context": 64, "dropout": 0, "norm": "pre", "positions": "rotary"}

RECIPES = {
    "tutorial": {
        "lm": Recipe(batch=9, rate=1e-3, epochs=5, window=22, filler=True, model={"init": "tutorial"}),
        "seq2seq": Recipe(batch=50, rate=1e-3, epochs=12, filler=True),
        "transformer": Recipe(
            batch=50, rate=1e-3, epochs=12, filler=True, architecture="transformer",
            model={"init": "tutorial", "reverse_target": False},
        ),
    },
    "fast": {
        "lm": Recipe(
            batch=24, rate=0.02, muon_rate=0.02, decay=0.1, cool_down=0.35, gain=0.1, patience=100,
            model=_FAST_LM, **_FAST,
        ),
        "seq2seq": Recipe(
            batch=256, rate=0.05, muon_rate=0.05, decay=0.1, cool_down=0.5, patience=600,
            round=30, cools_at=0.7, shortest=360,
            model={"width": 32, "hidden": 96, "reverse_target": True}, **_FAST,
        ),
        "transformer": Recipe(
            batch=48, rate=0.02, muon_rate=0.015, momentum=0.85, decay=0.15, cool_down=0.5, patience=2000,
            round=100, cools_at=0.6, architecture="transformer",
            model=_FAST_LM | {"width": 64, "hidden": 64, "layers": 3}, **_FAST,
        ),
    },
}  # fmt: skip
