"""How fast a run learns at each step, when it looks at its held-out data, and where it ends."""

import math
from typing import Any

from ..metrics import Score
from ..recipes import Recipe

WARM_UP = 10  # steps
FULL_RATE = 300  # steps; after them the rate falls as 1 / √step, or its own noise would hide what is being learnt
NEARLY_SOLVED, SOLVED = 0.9, 0.995  # held-out exact match; the bars for cooling down again, if it fell short


class Schedule:
    """The rate warms up, holds, and cools down to nothing. It follows from the history, so it needs no saving."""

    def __init__(self, recipe: Recipe, per_epoch: int, history: list[dict[str, Any]]) -> None:
        self.recipe, self.per_epoch = recipe, per_epoch
        self.scores = {row["step"]: Score(**row["held_out"]) for row in history}
        self.training_losses = {row["step"]: row["loss"] for row in history}
        self.last_round = max(self.scores, default=0)
        self.end = recipe.steps or recipe.epochs * per_epoch or self._own_end()

    def scale(self, step: int) -> float:
        if not self.recipe.cool_down:
            return 1.0
        base = min(1.0, (step + 1) / WARM_UP, math.sqrt(FULL_RATE / (step + 1)))
        return base * min(1.0, (1 - step / self.end) / self.recipe.cool_down)

    def ends_round(self, step: int) -> bool:
        if self.recipe.epochs:
            return step == self.end or step % self.per_epoch == 0
        # Rounds lengthen with the run, so that scoring stays a small part of it.
        length = min(self.recipe.round, max(10, 2 * self.per_epoch))
        return step == self.end or step >= max(self.last_round + length, 1.1 * self.last_round)

    def _own_end(self) -> float:
        """Infinity while the run is improving. If cooling down early leaves something to learn, the run goes on."""
        end, bar = math.inf, self.recipe.cools_at
        for step, score in self.scores.items():
            if end == math.inf:
                if self._has_stalled(step):
                    return self._cooled_from(step)
                if self._cooled_from(step) >= self.recipe.shortest and score.exact_match >= bar:
                    end = self._cooled_from(step)
            elif step == end and score.exact_match < SOLVED and not knows_by_heart(self.training_losses[step], score):
                end, bar = math.inf, NEARLY_SOLVED if bar < NEARLY_SOLVED else SOLVED
        return end

    def _cooled_from(self, step: int) -> int:
        return math.ceil(step / (1 - self.recipe.cool_down))

    def _has_stalled(self, step: int) -> bool:
        """The second half of the run so far gained too little on the first."""
        if step < max(self.recipe.patience, min(self.per_epoch, 10_000)):  # an epoch, unless that is very long
            return False
        before = min((score.loss for at, score in self.scores.items() if at <= step / 2), default=math.inf)
        since = min(score.loss for at, score in self.scores.items() if step / 2 < at <= step)
        return not since < (1 - self.recipe.gain) * before  # NaN is no gain


def knows_by_heart(training_loss: float, held_out: Score) -> bool:
    """The training examples have little left to teach."""
    return training_loss < held_out.loss / 3


def best_round(history: list[dict[str, Any]]) -> int:
    """Its step. More right answers win, unless chance explains the difference; then the lower loss does."""
    best_step, best = history[0]["step"], Score(**history[0]["held_out"])
    for row in history[1:]:
        score = Score(**row["held_out"])
        gain = score.exact_sequences - best.exact_sequences
        chance = math.sqrt(2 * min(best.exact_sequences, best.sequences - best.exact_sequences) + 4)
        if gain > chance or (gain >= -chance and score.loss < best.loss):
            best_step, best = row["step"], score
    return best_step
