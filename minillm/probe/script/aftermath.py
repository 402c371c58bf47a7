"""Watches what a script does with its model after training, be it in a function on text or in a bare loop.

The output layer is made to name a known token. Whether that token comes back as the next input shows how it decodes.
"""

import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from .. import guesses
from ..graph import FUSED_ATTENTION, PROJECTIONS, RECURRENT, is_carried, state_given
from ..operations import Location, base_of, caller, is_torchs, module_in, tensors_in, users_frame
from .alignment import as_ids, usual_ending
from .built import Built
from .meter import METER
from .rereading import Rereading
from .run import Draw, Prediction, Run, has_dropout
from .scoring import UNSCORED

BEST, RUNNERS_UP, REST = 12.0, [4.0, 3.0, 2.0], (-40.0, -50.0)  # logits; no two are equal, so a filter shows
CALLS_A_SITE = 16  # that are worth waiting for
PICKS = {"multinomial", "argmax", "max", "topk", "sort", "argsort"}
# With the place and the name of the argument for the chances.
DRAWS = [("random", "choice", 1, ""), ("random", "choices", 1, "weights")]
DRAWS += [("numpy.random", "choice", 3, "p"), ("numpy.random", "multinomial", 1, "pvals")]


class Aftermath:
    def __init__(self, run: Run, built: Built) -> None:
        self.run, self.built, self.loaded = run, built.modules, built.loaded
        batches = [batch for batch in run.batches if batch.scoring.labels]
        inner = [batch.alignment.inner_ids() if batch.alignment else batch.scoring.taught() for batch in batches]
        batches = batches or [batch for batch in run.batches if batch.scoring.heads]
        self.tokens = [id for id, _ in Counter(id for ids in inner for id in ids.tolist()).most_common(8)]
        self.ending = None if (end := usual_ending(run.alignments)) in self.tokens else end
        self.weights = batches[-1].head_and_tables() if batches else []
        self.classes = batches[-1].scoring.classes if batches else 0
        ends = [batches[-1].scoring.heads[-1], *batches[-1].lookups] if self.weights else []
        self.users = {op.module for op in ends if op.module and set(self.weights) & set(map(base_of, op.inputs))}
        self.texts = {base_of(ids) for each in run.alignments for ids in each.read if _is_a_small_part(ids)}
        self.twins: dict[Tensor, tuple[nn.Module, bool]] = {}
        self.modules_seen, self.rereading = 0, Rereading()
        self.calls, self.learnt_at = Counter[Location | None](), 0.0  # by site; the time of the last that told anything
        self.states: list[Tensor] = []  # that recurrent layers were given
        self.ends: list[Tensor] = []  # and that they returned
        self._await_a_call()

    def _await_a_call(self) -> None:
        self.ids: Tensor | None = None
        self.drops = False
        self.earlier_states, self.states = self.states, []
        self.earlier_ends, self.ends = self.ends, []
        self.has_context: list[bool] = []  # for each recurrent layer
        self.keys: list[int] = []  # for each attention

    def observed(self, name: str, args: tuple, kwargs: dict, result: Any) -> Any:
        """An operation's result, or what the script gets in its place."""
        if not self.weights:
            return result
        given, last = list(tensors_in((args, kwargs))), self.run.predictions[-1] if self.run.predictions else None
        if last and last.unread is not None and any(x is last.unread for x in given):
            last.unread = None
        if last and name == "setitem" and base_of(args[0]) in self.texts:
            self.run.overwrite = caller(sys._getframe(1))
        if name in PROJECTIONS and result.shape[-1:] == (self.classes,) and (model := self._owner(given, True)):
            return self._predict(model, result)
        if name == "one_hot" or (name == "embedding" and self._owner(given[1:], False)):
            self.ids = given[0].cpu().clone()
        elif name in RECURRENT:
            self.ids = as_ids(given[0].cpu()) if self.ids is None else self.ids
            state = state_given(args).detach().clone()
            self.has_context.append(bool(state.any()) and not any(map(state.equal, self.earlier_states)))
            self.states.append(state)
            if self.rereading.is_complete_after(args, result):
                self.run.rereading = caller(sys._getframe(1))
            self.ends += [x.detach() for x in tensors_in(result)]
        elif name == "dropout":
            if kwargs.get("training") and kwargs.get("p") and (place := caller(sys._getframe(1))):
                self.drops |= place.module is None  # in a module, the model's own laws see it
        elif name in FUSED_ATTENTION:
            self.keys.append(given[1].size(-2 if "scaled" in name else 0))
        elif name == "softmax" and self.ids is not None:
            if result.dim() > 2 and result.size(-2) == 1:  # of one query
                self.keys.append(result.size(-1))
        elif last and self.ids is None and given:
            self._note_choice(last, name, given[0], result)
        return result

    def _owner(self, given: list[Tensor], is_head: bool) -> nn.Module | None:
        """Of one of these weights: the trained model, or another like it, as is built to load a checkpoint into."""
        if self.modules_seen != len(self.built):
            self.modules_seen, self.twins = len(self.built), self._twins()
        found = (self.twins.get(base_of(x)) for x in given)
        return next((twin[0] for twin in found if twin and (twin[1] or not is_head)), None)

    def _twins(self) -> dict[Tensor, tuple[nn.Module, bool]]:
        """Each output layer and table, with its model and whether it is the output layer."""
        holders = [module for module in self.built if set(self.weights) <= set(module.parameters())]
        if not holders:
            return {}
        # A tied weight is also held by its embedding alone, which is like every other embedding.
        models = [module for module in holders if self.users and self.users <= set(module.modules())]
        holder = (min if models else max)(models or holders, key=lambda module: len(list(module.modules())))
        paths = {path: w is self.weights[0] for path, w in holder.named_parameters() if w in set(self.weights)}
        alike = (module for module in self.built if type(module) is type(holder))
        return {w: (module, paths[path]) for module in alike for path, w in module.named_parameters() if path in paths}

    def _is_untrained(self, model: nn.Module) -> bool:
        """Weights may also be copied one by one."""
        head, trained = next(w for w, twin in self.twins.items() if twin == (model, True)), self.weights[0]
        if head is trained or head.shape != trained.shape or not self.loaded.isdisjoint(model.modules()):
            return False
        return bool(torch.cosine_similarity(head.flatten().cpu(), trained.flatten().cpu(), dim=0) < 0.5)

    def _predict(self, model: nn.Module, logits: Tensor) -> Tensor:
        """The last position of the last row gets a token of its own, if training showed enough to choose from."""
        ids, best, decoy, runners_up = None, UNSCORED, UNSCORED, list[int]()
        site = _call_site(sys._getframe(1))
        if len(self.tokens) > len(RUNNERS_UP) + 1:
            ids, (decoy, *others) = self.ids, self.tokens
            turn = len(self.run.predictions) % len(others)
            best, *runners_up = (others[turn:] + others[:turn])[: len(RUNNERS_UP) + 1]
            if self.ending is not None and not self.calls[site]:  # only a beam search takes it up
                runners_up[0] = self.ending
            logits = _steered(logits, best, runners_up, decoy)
        # Attention to a source has many keys, even if that to the text itself has one.
        forgets = not any(self.has_context) if self.has_context else 1 in self.keys[:1]
        is_random = self.drops or has_dropout(model, switched_on=True)
        stranger = model if self._is_untrained(model) else None
        goes_on = any(is_carried(state, self.earlier_ends) for state in self.states)
        facts = runners_up, self.ending in runners_up, site, is_random, forgets, goes_on, stranger
        self.run.predictions.append(Prediction(ids, best, decoy, *facts, logits.grad_fn))
        self.calls[site] += 1
        self.learnt_at = time.monotonic() if self.calls[site] <= CALLS_A_SITE else self.learnt_at
        self._await_a_call()
        METER.work += 1
        return logits

    def _note_choice(self, last: Prediction, name: str, given: Tensor, result: Any) -> None:
        frame = users_frame(sys._getframe(1))
        if name == "softmax" and given.shape[-1:] == (self.classes,):
            last.unread, last.softmax = result, caller(frame)
            last.leaves_no_token = bool(given.isneginf().all())
        elif name in PICKS:
            last.pick = caller(frame)
        if name == "multinomial" and frame:
            last.draw = _draw(torch.atleast_2d(given.detach())[-1].cpu(), frame)

    def note_draw(self, choices: Any, chances: Any, frame: FrameType) -> None:
        """One by `random` or numpy. Without chances, it is a draw of a token only if the best is among its choices."""
        last = self.run.predictions[-1] if self.run.predictions else None
        if last and self.ids is None and last.draw is None:
            with suppress(TypeError, ValueError, RuntimeError):  # they are no numbers
                if chances is not None and 1 < len(chances) <= self.classes:
                    last.draw, last.pick = _draw(torch.as_tensor(chances), frame), caller(frame)
                elif chances is None and last.pick and len(choices) > 1 and last.best in choices:
                    last.draw, last.pick = Draw(None, None, None, None, is_even=True), caller(frame)


def _is_a_small_part(ids: Tensor) -> bool:
    """Of a whole text, unlike a view of a buffer that is filled for each batch."""
    return base_of(ids).numel() > 10 * ids.numel()


def _steered(logits: Tensor, best: int, runners_up: list[int], decoy: int) -> Tensor:
    row = torch.linspace(*REST, logits.size(-1), device="cpu")
    row[runners_up] = torch.tensor(RUNNERS_UP, device="cpu")
    steered = row.to(logits).expand_as(logits).contiguous()
    cells = steered.view(-1, logits.size(-1))
    cells[:-1, decoy] = cells[-1:, best] = BEST
    return steered + (logits - logits.detach())  # a gradient still passes


def _draw(chances: Tensor, frame: FrameType) -> Draw:
    ranked = chances.sort(descending=True).values
    slope = float((ranked[0] / ranked[1]).log()) / (BEST - RUNNERS_UP[0]) if len(ranked) > 1 else None
    kept = int((ranked > 0).sum()) if ranked.dtype.itemsize >= 4 else None
    return Draw(slope, kept, _setting(frame, guesses.TEMPERATURE), _setting(frame, guesses.TOP_K), _is_a_power(ranked))


def _is_a_power(ranked: Tensor) -> bool:
    """Of the logits themselves, where a softmax would give one of their exponentials."""
    logits = torch.tensor([BEST, *RUNNERS_UP], device="cpu")[: len(ranked)]
    powers = ranked[: len(logits)].float().log().diff() / logits.log().diff()
    return len(powers) > 1 and bool((powers / powers[0] - 1).abs().max() < 0.01)


@contextmanager
def draws_observed(watching: Callable[[], Aftermath | None]) -> Iterator[None]:
    """Many samplers leave torch for the draw itself."""

    def observer(draw: Callable, place: int, keyword: str) -> Callable:
        def observed(*args: Any, **kwargs: Any) -> Any:
            if args and (aftermath := watching()):
                aftermath.note_draw(args[0], args[place] if args[place:] else kwargs.get(keyword), sys._getframe(1))
            return draw(*args, **kwargs)

        return observed

    with ExitStack() as stack:
        for module, name, place, keyword in DRAWS:
            if owner := sys.modules.get(module):
                stack.enter_context(patch.object(owner, name, observer(getattr(owner, name), place, keyword)))
        yield


def _call_site(frame: FrameType | None) -> Location | None:
    """The line that called the outermost `forward`."""
    site = frame
    while frame:
        if frame.f_code.co_name == "forward" and module_in(frame) and not is_torchs(frame):
            site = frame.f_back
        frame = frame.f_back
    return caller(site)


def _setting(frame: FrameType, pattern: Any) -> float | None:
    """A variable of the function that draws."""
    names = filter(pattern.fullmatch, (*frame.f_code.co_varnames, *frame.f_code.co_names))
    return next((value for name in names if type(value := frame.f_locals.get(name)) in (int, float)), None)
