"""How fast a run learns at each step, when it looks at its held-out data, and where it ends."""

import math
from typing import Any

from .metrics import Score
from .recipes import Recipe

WARM_UP = 10  # steps
FULL_RATE = 250  # steps; after them the rate falls as 1 / √step, or its own noise would hide what is being learnt
SOLVED = 0.95  # held-out exact match from which cooling down does the rest


class Schedule:
    """The rate warms up, holds, and cools down to nothing. It follows from the history, so it needs no saving."""

    def __init__(self, recipe: Recipe, per_epoch: int, history: list[dict[str, Any]]) -> None:
        self.recipe, self.per_epoch = recipe, per_epoch
        self.last_round = history[-1]["step"] if history else 0
        self.end: float = math.inf  # while the held-out score is still improving
        if recipe.steps or recipe.epochs:
            self.end = recipe.steps or recipe.epochs * per_epoch
        elif settled := self._settled_at({row["step"]: Score(**row["held_out"]) for row in history}):
            self.end = math.ceil(settled / (1 - recipe.cool_down))

    def scale(self, step: int) -> float:
        if not self.recipe.cool_down:
            return 1.0
        base = min(1.0, (step + 1) / WARM_UP, math.sqrt(FULL_RATE / (step + 1)))
        return base * min(1.0, (1 - step / self.end) / self.recipe.cool_down)

    def ends_round(self, step: int) -> bool:
        if self.recipe.epochs:
            return step == self.end or step % self.per_epoch == 0
        # Rounds lengthen with the run, so that scoring stays a small part of it.
        return step == self.end or step >= max(self.last_round + min(50, 10 * self.per_epoch), 1.1 * self.last_round)

    def _settled_at(self, scores: dict[int, Score]) -> int | None:
        """The first round at which the task was solved, or the run's second half had gained too little on its first."""
        earliest = max(self.recipe.patience, min(self.per_epoch, 10_000))  # an epoch, unless that is very long
        for step, score in scores.items():
            before = min((s.loss for at, s in scores.items() if at <= step / 2), default=math.inf)
            since = min(s.loss for at, s in scores.items() if step / 2 < at <= step)
            if (step >= FULL_RATE and score.exact_match >= SOLVED) or (
                step >= earliest and since >= (1 - self.recipe.gain) * before
            ):
                return step
        return None
