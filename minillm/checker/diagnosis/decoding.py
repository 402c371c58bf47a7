"""Finds the loops in which a script feeds its model the tokens that it writes."""

import math
from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from ...probe.script.run import Draw, Prediction, Run
from ..law import Broken, Doubtful, Verdict

FEWEST_STEPS = 3
HOTTEST = 6  # temperature that could be meant
BLURRING = {"mul", "div", "truediv", "tanh", "sigmoid", "softmax"}  # behind the output layer, they hide its best token


@dataclass(frozen=True)
class Step:
    prediction: Prediction
    token: int  # the new one in the next input
    kind: str  # that input "grows", "slides", is "filled" in one place, or is a "single" token

    @property
    def is_right(self) -> bool:
        return self.token == self.prediction.best or (self.kind == "filled" and self.token == self.prediction.decoy)


@dataclass(frozen=True)
class Loop:
    steps: list[Step]

    @property
    def first(self) -> Prediction:
        return self.steps[0].prediction

    @property
    def goes_astray(self) -> bool:
        """A prompt may be fed in the same loop, and a wrong token may be right by chance."""
        draws = [step.prediction.draw for step in self.steps]
        is_flat = all(draw and draw.slope is not None and draw.slope < 1 / HOTTEST for draw in draws)
        is_rare = 5 * sum(step.is_right for step in self.steps) <= len(self.steps)
        return is_flat or (is_rare and not self.steps[-1].is_right)

    @property
    def takes_another_position(self) -> bool:
        longer = [step for step in self.steps if step.prediction.ids is not None and step.prediction.ids.numel() > 1]
        return len(longer) > 1 and all(not step.is_right and step.token == step.prediction.decoy for step in longer)

    @property
    def forgets(self) -> bool:
        return all(step.kind == "single" and step.prediction.forgets for step in self.steps[1:])

    @property
    def decodes(self) -> bool:
        """Scoring a given text, a token or a window at a time, looks much the same."""
        builds_a_text = self.first.pick and all(step.kind in ("grows", "filled") for step in self.steps)
        follows = all(step.is_right for step in self.steps[-FEWEST_STEPS:])
        return bool(follows or self.takes_another_position or self.first.draw or builds_a_text)


def loops_in(run: Run) -> list[Loop]:
    behind = (
        (op, batch.scoring.classes) for batch in run.batches if batch.scoring.heads for op in batch.scoring.between
    )
    if any(op.name in BLURRING and op.outputs[0].shape[-1:] == (classes,) for op, classes in behind):
        return []
    by_site = defaultdict(list)
    for before, after in pairwise(run.settled_predictions):
        if before.ids is not None and after.ids is not None and (new := _new_token(before.ids, after.ids)):
            by_site[before.site, after.site].append(Step(before, *new))
    return [loop for loop in map(Loop, by_site.values()) if len(loop.steps) >= FEWEST_STEPS and loop.decodes]


def _new_token(before: Tensor, after: Tensor) -> tuple[int, str] | None:
    before, after = torch.atleast_2d(before, after)
    last = int(after.flatten()[-1])
    if before.numel() == after.numel() == 1:
        return last, "single"
    for old, new in ((before, after), (before.mT, after.mT)):
        if new[..., :-1].equal(old):
            return last, "grows"
        if old.size(-1) > 2 and new[..., :-1].equal(old[..., 1:]):
            return last, "slides"
    is_filled = before.shape == after.shape and len(after) == 1 and (before != after).sum() == 1
    return (int(after[before != after]), "filled") if is_filled else None


def wrong_draw(draw: Draw, place: str | None) -> Verdict | None:
    """An option that does nothing is a warning: it may belong to another way of sampling."""
    temperature, slope = draw.temperature, draw.slope
    if temperature and slope and not math.isclose(temperature, 1, rel_tol=0.03):
        if math.isclose(slope, temperature, rel_tol=0.01):
            return Broken("the logits are multiplied by the temperature, not divided", place)
        if math.isclose(slope, 1, rel_tol=0.01):
            cause = "it is not applied, or divides the probabilities and not the logits."
            return Doubtful(f"a temperature of {temperature:g} does not change the draw", place, cause=cause)
    if draw.top_k and draw.kept and draw.kept > draw.top_k >= 1:
        cause = "dropped tokens get a finite logit, or the filter keeps too many, or is not applied."
        return Doubtful(f"with a top-k of {draw.top_k}, {draw.kept} tokens can be drawn", place, cause=cause)
    return None


def ending_in(loop: Loop, run: Run) -> int | None:
    """The prompt's last token, if training showed it only at the end of every text."""
    rows, prompt = [batch.alignment for batch in run.batches if batch.alignment], loop.first.ids
    if not rows or prompt is None or prompt.numel() < 2 or loop.steps[0].kind != "grows":
        return None
    token, last = int(prompt.flatten()[-1]), torch.cat([each.last_labels() for each in rows])
    is_elsewhere = any(token in each.inner_ids() or token in each.ids[:, 0] for each in rows)
    return token if len(last) > 2 and (last == token).all() and not is_elsewhere else None
