"""The model as the laws see it: (B, T) ids in, (B, T, V) logits out, whatever its own convention."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..probe import guesses, weights
from ..probe.adapter import EXAMPLE, Adapter
from ..probe.caching import Cached, ways_to_cache
from ..probe.calls import outputs_of
from ..probe.convention import Uncallable, infer
from ..probe.crash import Crash, their_code
from ..probe.leak import difference
from ..probe.operations import Operation, Recording
from ..probe.profile import Profile
from ..probe.rig import Rig
from ..probe.state import members
from ..report import Result
from .law import NotChecked

NOTHING = nullcontext()


@dataclass(frozen=True)
class Seen:
    """What a script's training showed of how its model is used."""

    openings: frozenset[int] | None = None  # the ids that rows begin with
    source_padding: int | None = None  # the id that fills sources up to the longest in their batch
    rows: int | None = None  # of a batch
    length: int | None = None  # of every batch, if all are windows of one length
    crops_the_source: bool = False  # with the ids, as the masks of the two cannot be told apart
    scores_only_the_end: bool = False  # each row has one label
    takes_the_log: bool = False  # of the probabilities that the model gives
    passes_a_chance: bool = False  # such as that of scheduled sampling, which evaluation would not pass
    is_replayed: bool = False  # the masks and states that the model gets are our cuttings of the script's


class Subject:
    """Use it inside `with subject.held():`, which hands the model back as it came."""

    def __init__(self, model: nn.Module | Adapter, seen: Seen | None = None) -> None:
        self.seen = seen or Seen()
        self.adapter = model if isinstance(model, Adapter) else Adapter(model)
        self.module = self.adapter.model
        self.rig = Rig(self.module)
        self.cached = self.adapter.cached  # the law on caches may find one
        self.anatomies: dict[bool, Any] = {}
        self.results: dict[str, Result] = {}
        self.setting: dict[str, Any] = {}
        self.doubt = 0.0  # the largest difference between runs of one shape that was put down to rounding
        self._recent = lru_cache(2)(self._run)
        try:
            self.convention = infer(self.rig, self.adapter)
            with self.rig.holding():
                self.rig.set(shaken=True)
                self.profile = Profile(self.rig, self.convention, self.adapter.vocab_size, self.adapter.context)
                self.shifts_its_target = self._shifts_its_target()
        except (Uncallable, Crash) as error:
            advice = f"Say how to call the model with an adapter:\n\n{EXAMPLE}"
            raise InputError(f"cannot get logits: {error}\n{advice}") from error

    @contextmanager
    def held(self) -> Iterator[Subject]:
        with self.rig.holding():
            self.set()
            yield self

    def _shifts_its_target(self) -> bool:
        """Whether this is a decoder that is handed the answer itself, and supplies the start token."""
        call = self.convention.call
        if not call.source or self.convention.last_only:
            return False
        self.set(shaken=True)
        ids = self.example()
        before, after = self.logits(ids), self.logits(self.others(ids))
        if not difference(before[:, 0], after[:, 0], self.tolerance):
            return bool(difference(before, after, self.tolerance))
        with suppress(Crash), self.call(ids.size(1)):  # only with a start token of its own can it run free
            alone = outputs_of(replace(call, source=None, needs_targets=False)(call.sources(ids)))
            return bool(call.targets) and any(x.dim() == 3 and x.size(-1) == self.convention.classes for x in alone)
        return False

    def set(self, training: bool = False, shaken: bool = False, gain: float = 1, float64: bool = False) -> None:
        """Choose the mode, and whether the weights are as given or shaken by noise."""
        self.setting = {"training": training, "shaken": shaken, "gain": gain, "float64": float64}
        self.tolerance, self.sharpened = self.profile.tolerance, float64
        self.rig.set(**self.setting)
        self._recent.cache_clear()

    def tokens(self, rows: int, length: int, seed: int = 0) -> Tensor:
        """Random ids, other than those that the model takes for padding."""
        generator = torch.Generator().manual_seed(seed)
        draws = torch.randint(len(self.profile.plain_ids), (rows, length), generator=generator, device="cpu")
        return self.profile.plain_ids[draws].to(self.rig.device)

    def example(self, seed: int = 0) -> Tensor:
        """Random ids of a shape that the model takes."""
        return self.tokens(self.convention.rows, self.convention.length, seed)

    def others(self, ids: Tensor, seed: int = 0) -> Tensor:
        """A different id in every place."""
        drawn = self.tokens(1, ids.numel(), seed + 1_000_003).view(ids.shape)
        plain = self.profile.plain_ids.to(ids.device)
        return torch.where(drawn != ids, drawn, torch.where(ids == plain[0], plain[1], plain[0]))

    def with_other_rows(self, ids: Tensor, row: int) -> Tensor:
        changed = self.others(ids)
        changed[row] = ids[row]
        return changed

    @contextmanager
    def call(self, length: int) -> Iterator[None]:
        """Around one call. In training the seed follows the length, so stochastic depth skips other layers at each."""
        training = self.setting["training"]
        dropout = not (training or self.profile.random_in_eval)  # where it is on, it does nothing
        # Checkpointing takes another path when a gradient is wanted. Short inputs can afford one.
        gradient = torch.is_grad_enabled() or (training and length <= 8 and self.profile.differentiable)
        with self.rig.call(length if training else 0, dropout), torch.set_grad_enabled(gradient):
            yield

    def _run(self, rows: tuple, states: bool) -> Tensor:
        ids = torch.tensor(rows, device=self.rig.device)
        with self.call(ids.size(1)):
            return self.profile.predictions(ids, states).detach()

    def logits(self, ids: Tensor | list, states: bool = False) -> Tensor:
        """(B, T, V), with dropout off and no memory of earlier calls.

        If the model gives only its last position, T is 1. Then `states` asks for the hidden states behind it.
        """
        return self._recent(tuple(map(tuple, torch.as_tensor(ids).tolist())), states and self.convention.last_only)

    def takes(self, ids: Tensor, states: bool = False) -> bool:
        return self.crash_on(ids, states) is None

    def crash_on(self, ids: Tensor, states: bool = False) -> Crash | None:
        try:
            self.logits(ids, states)
        except Crash as crash:
            return crash
        return None

    def require(self, ids: Tensor) -> None:
        """Raises the model's crash, if it does not take these ids."""
        self.logits(ids)

    def record(self, ids: Tensor, states: bool = False) -> list[Operation]:
        with self.call(ids.size(1)), Recording(ids) as recording:
            self.profile.predictions(ids, states)
        return recording.operations

    def logits_given(
        self, ids: Tensor, sources: Tensor | None = None, around: Any = NOTHING, **keywords: Any
    ) -> Tensor:
        """With other sources than the usual one, or with further arguments."""
        call = self.convention.call.given(**keywords)
        with self.call(ids.size(1)), around:
            return self.convention.read(call(ids) if sources is None else call.decode(sources, ids), *ids.shape)

    def _ids(self, ids: Tensor | list) -> Tensor:
        return torch.as_tensor(ids, device=self.rig.device)

    def as_is(
        self, ids: Tensor | list, seed: int = 0, after: Tensor | list | None = None, around: Any = NOTHING
    ) -> Tensor:
        """The logits with dropout left alone, and with whatever a call on `after` leaves behind."""
        if after is not None:
            self.as_is(after)
        with self.rig.call(seed, dropout=True, forget=after is None), around:
            return self.convention.logits(self._ids(ids)).clone()

    def losses(self, ids: Tensor | list, labels: Tensor | list, around: Any = NOTHING) -> list[Tensor]:
        """Whatever the model returns, given labels, that could be a loss: a number, or one for each token."""
        ids, labels = self._ids(ids), self._ids(labels)
        with self.rig.call(seed=ids.size(1) if self.setting["training"] else 0), around:
            if self.adapter.loss is None:
                output = self.convention.call.loss(ids, labels)
            else:
                with their_code():
                    output = self.adapter.loss(ids.clone(), labels.clone())
        found = outputs_of(torch.tensor(output) if isinstance(output, float) else output)
        found += outputs_of([value for name, value in vars(self.module).items() if name in guesses.LOSS_ATTRIBUTES])
        per_token = [tuple(ids.shape), (len(ids), ids.size(1) - 1)]
        shapes = {(), (1,), *per_token, *((B * T,) for B, T in per_token)}
        return [tensor for tensor in found if tensor.shape in shapes]

    def gradients(self, ids: Tensor | list) -> dict[str | None, Tensor]:
        """By the weight's name, which is None if it is not registered."""
        names: dict[Tensor, str] = {weight: name for name, weight in self.module.named_parameters()}
        with self.rig.call(), torch.enable_grad():
            found = weights.gradients([self.convention.logits(self._ids(ids))], names)
        return {names.get(weight): gradient for weight, gradient in found.items()}

    def through_cache(self, ids: Tensor | list, ends: list[int], around: Any = NOTHING) -> Tensor:
        """The logits of the last chunk, when the ids are fed in chunks that end at `ends`."""
        ids, cache, step = self._ids(ids), None, self.cached
        if step is None and (step := self.find_cache()) is None:
            raise InputError("through_cache needs a model that takes a cache, or an adapter with `cached`")
        with self.call(ids.size(1)):
            for start, end in pairwise([0, *ends]):
                with around if end == ends[-1] else NOTHING, their_code():
                    output, cache = step(ids[:, start:end].clone(), cache)
                    logits = outputs_of(output)[0].reshape(len(ids), -1, self.convention.classes)
        return logits

    def find_cache(self) -> Cached | None:
        """Of the ways to pass one that run, the first that gives the right logits, if any does."""
        ids, running = self.tokens(1, 3), []
        for self.cached in ways_to_cache(self.convention.call):  # noqa: B020
            with suppress(Crash):
                if not difference(self.through_cache(ids, [2, 3])[:, -1], self.logits(ids)[:, -1], guesses.CLEARLY):
                    return self.cached
                forgets = not difference(self.through_cache(ids, [2, 3]), self.logits(ids[:, 2:]), guesses.CLEARLY)
                if not forgets or any(map(guesses.CACHE.fullmatch, self.convention.call.signature.parameters)):
                    running.append(self.cached)
        self.cached = running[-1] if running else None
        return self.cached

    def with_two_sources(self) -> Iterator[Tensor]:
        """A decoder's logits, before and after the source of the middle row is changed."""
        ids, call = self.example(), self.convention.call
        first = call.sources(ids)[0]
        moved = first.roll(1)  # and one token is replaced: an encoder may be blind to order
        for source in (first, moved.masked_fill((moved == first) | (moved == first.unique()[-2:][0]), first.max())):
            sources = call.sources(ids)
            sources[middle := len(ids) // 2] = source
            yield self.logits_given(ids, sources).roll(-1 - middle, 0)  # which puts that row last

    def member(self, path: str) -> Any:
        return dict(members(self.module))[path]

    def gap(self, results: Callable[[], tuple[Tensor, Tensor]], same_shape: bool = False) -> float:
        """How far apart two results are, or 0 if rounding explains it.

        Runs of the same shape usually agree to the bit. Any difference gets a second opinion in float64, where
        rounding shrinks a billionfold and a real leak, however small, stays the size it was.
        """
        if self.profile.is_quantized and difference(*results(), 0):
            raise NotChecked("quantization scales all tokens together, which hides any leak; check the float model")
        if not self.sharpened:
            if not difference(*results(), 0 if same_shape else self.tolerance):
                return 0.0
            self.sharpen()
        first, second = results()
        tolerance = self.tolerance if same_shape else max(self.tolerance, guesses.tolerance_of(torch.float32))
        if size := difference(first, second, tolerance):
            self._recent.cache_clear()
            if difference(first, results()[0], tolerance):
                raise NotChecked("the same input gives different outputs, even with every seed fixed")
        elif same_shape:
            self.doubt = max(self.doubt, difference(first, second, 0))
        return size

    def sharpen(self) -> None:
        """Go over to float64, if the model can."""
        setting = self.setting
        try:
            self.set(**setting | {"float64": True})
            self.tolerance = Profile.coarsest(self.record(self.example()))
        except Crash:
            self.set(**setting)
        self.sharpened = True

    def blunt(self) -> None:
        """Go back to the model's own precision, and stay there."""
        self.set(**self.setting | {"float64": False})
        self.sharpened = True

    def conditions(self) -> str:
        """The setting, as the end of a sentence."""
        mode = ", in training mode" if self.setting["training"] else ""
        if self.setting["gain"] != 1:
            return f"{mode}, once the weights are {self.setting['gain']:g} times larger"
        return f"{mode}, with noise added to the weights" if self.setting["shaken"] else mode

    def snippet(self, *lines: str, float64: bool = False) -> str:
        """Code that repeats `lines` in the present setting. In them, `run` is this subject."""
        setting = self.setting | {"float64": float64 and self.setting["float64"]}
        options = [f"{name}={value}" for name, value in setting.items() if value and (name, value) != ("gain", 1)]
        return "\n    ".join([f"with minillm.examine({', '.join(['model', *options])}) as run:", *lines])
