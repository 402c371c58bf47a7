"""Finds the loops in which a script feeds its model the tokens that it writes."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from ...probe.operations import Location
from ...probe.script.alignment import Alignment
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
class Sampler:
    steps: list[Step]
    before: Prediction | None  # the call before the first

    @property
    def prompt(self) -> Tensor | None:
        """With a cache, it is read in a call of its own."""
        ids, kind = self.first.ids, self.steps[0].kind
        if kind == "single" and self.before and ids is not None and self.before.best in ids:
            return self.before.ids
        return ids if kind == "grows" else None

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
    def ignores_the_chances(self) -> bool:
        return all(step.prediction.draw and step.prediction.draw.is_even for step in self.steps)

    @property
    def takes_another_position(self) -> bool:
        longer = [step for step in self.steps if step.prediction.ids is not None and step.prediction.ids.numel() > 1]
        return len(longer) > 1 and all(not step.is_right and step.token == step.prediction.decoy for step in longer)

    @property
    def forgets(self) -> bool:
        return all(step.kind == "single" and step.prediction.forgets for step in self.steps[1:])

    @property
    def reads_twice(self) -> bool:
        return all(step.kind in ("grows", "slides") and step.prediction.goes_on for step in self.steps[-2:])

    @property
    def decodes(self) -> bool:
        """Scoring a given text, a token or a window at a time, looks much the same."""
        builds_a_text = self.first.pick and all(step.kind in ("grows", "filled") for step in self.steps)
        follows = all(step.is_right for step in self.steps[-FEWEST_STEPS:])
        return bool(follows or self.takes_another_position or self.first.draw or builds_a_text)


def samplers_in(run: Run) -> list[Sampler]:
    behind = (
        (op, batch.scoring.classes) for batch in run.batches if batch.scoring.heads for op in batch.scoring.between
    )
    if any(op.name in BLURRING and op.outputs[0].shape[-1:] == (classes,) for op, classes in behind):
        return []
    calls = run.settled_predictions
    by_site, searches = defaultdict(list), _beam_searches(calls)
    for before, after in pairwise(calls):
        is_one_loop = before.site == after.site and before.site not in searches
        if is_one_loop and (new := _new_token(before.ids, after.ids, before.best)):
            by_site[before.site].append(Step(before, *new))
    earlier = {id(after): before for before, after in pairwise(calls)}
    loops = (Sampler(steps, earlier.get(id(steps[0].prediction))) for steps in by_site.values())
    return [loop for loop in loops if len(loop.steps) >= FEWEST_STEPS and loop.decodes]


def _beam_searches(calls: list[Prediction]) -> set[Location | None]:
    """The lines at which one text is tried with the best token, and then with a runner-up in its place."""
    return {
        second.site
        for offer, first, second in zip(calls, calls[1:], calls[2:], strict=False)
        if (a := first.tokens)[:-1] == (b := second.tokens)[:-1] == offer.tokens != []
        if a[-1] == offer.best and b[-1] in offer.runners_up
    }


def _new_token(before: Tensor | None, after: Tensor | None, best: int) -> tuple[int, str] | None:
    if before is None or after is None:
        return None
    before, after = torch.atleast_2d(before, after)
    last = int(after.flatten()[-1])
    if before.numel() == after.numel() == 1:
        return last, "single"
    for old, new in ((before, after), (before.mT, after.mT)):
        if new[..., :-1].equal(old):
            return last, "grows"
        if old.size(-1) > 2 and new[..., :-1].equal(old[..., 1:]):
            return last, "slides"
    if before.shape == after.shape == (len(after), 1) and last == best:  # one for each row of a batch
        return last, "single"
    is_filled = before.shape == after.shape and len(after) == 1 and (before != after).sum() == 1
    return (int(after[before != after]), "filled") if is_filled else None


def extended_ending(run: Run) -> Prediction | None:
    """A call on the end token, when the three calls after a prediction each take up one of its best three tokens."""
    calls = run.settled_predictions
    for place, offer in enumerate(calls):
        fed = [token for each in calls[place + 1 : place + 4] for token in each.tokens[-1:]]
        if offer.offers_the_end and fed == [offer.best, *offer.runners_up[:2]]:
            return calls[place + 2]
    return None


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


def doubts_about(loop: Sampler, run: Run) -> Iterator[Doubtful]:
    first = loop.first
    if first.stranger and run.held.isdisjoint(first.stranger.parameters()):  # or it is about to be trained
        cause = "a new model is built, and no checkpoint is loaded into it."
        yield Doubtful("the model that writes is not the one that was trained", first.site, cause=cause)
    if loop.reads_twice:
        cause = "the state is passed on, and the whole text too. Pass only the new token, or start from zeros."
        yield Doubtful("the model reads tokens again that its state already holds", first.site, cause=cause)
    if first.unread is not None:
        yield Doubtful("these probabilities are never used, so no option changes the text", first.softmax)
    if run.alignments and (token := _ending_in(loop, run.alignments)) is not None:
        message = f"the prompt ends in token {token}, which ended every text in training"
        yield Doubtful(message, first.site, cause="the prompt is encoded with its end token.")
    if run.alignments and (token := _missing_start(loop, run)) is not None:
        message = f"every text in training started with token {token}, but this one does not"
        yield Doubtful(message, first.site, cause="the start token is left out, or another stands for it.")


def _ending_in(loop: Sampler, rows: list[Alignment]) -> int | None:
    """The prompt's last token but for padding, if training showed it only at the end of every text."""
    prompt, last = loop.prompt, torch.cat([each.last_labels() for each in rows])
    if prompt is None or prompt.numel() < 2 or len(last) < 3:
        return None
    token, tail = int(last[0]), prompt.flatten().unique_consecutive()[-2:].tolist()
    is_elsewhere = any(id in each.inner_ids() or id in each.ids[:, 0] for each in rows for id in {token, tail[-1]})
    return token if token in tail and (last == token).all() and not is_elsewhere else None


def _missing_start(loop: Sampler, run: Run) -> int | None:
    """A token at a time, the start may have been fed by another line."""
    firsts = torch.cat([each.ids[:, 0] for each in run.alignments])
    token, seconds = int(firsts[0]), torch.cat([each.ids[:, 1:2] for each in run.alignments])
    is_a_start = (firsts == token).all() and len(seconds.unique()) > 2
    is_whole = loop.steps[0].kind in ("grows", "single")
    if not (is_a_start and is_whole) or any(token in each.inner_ids() for each in run.alignments):
        return None
    calls = run.predictions if loop.steps[0].kind == "single" else [loop.first]
    may_have_begun = run.was_cut_anywhere and loop.first is run.predictions[0]
    return None if may_have_begun or any(each.ids is None or token in each.ids for each in calls) else token
