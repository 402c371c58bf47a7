"""Works out what a model's loss computes."""

import math
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from ...probe import guesses
from ...probe.crash import Crash
from ...probe.operations import Recording
from ..law import Broken, NotChecked, Verdict
from ..subject import Subject
from ..twins import assignment


def cross_entropy(logits: Tensor, labels: Tensor, shift: int = 0) -> Tensor:
    """Minus the log-probability that position t gives to label t + shift, in float64: (B, T - shift)."""
    log_probabilities = logits.log_softmax(-1)[:, : logits.size(1) - shift]
    return -log_probabilities.gather(-1, labels.cpu()[:, shift:, None]).squeeze(-1)


@dataclass(frozen=True)
class Fit:
    """loss = scale * mean cross-entropy + extra. Extra is what the labels do not move, such as a router's loss."""

    shift: int
    scale: float
    extra: float
    count: int  # of labels

    def scale_is(self, *values: float) -> bool:
        return any(math.isclose(self.scale, value, rel_tol=guesses.LOSS_WITHIN) for value in values)


class Loss:
    """The model's own loss, on one input and several sets of labels."""

    def __init__(self, model: Subject) -> None:
        model.set(shaken=True)
        if model.convention.last_only:
            raise NotChecked("the model gives no logits for earlier positions, to compare a loss with")
        if not model.losses(ids := model.example(), ids):
            model.set(shaken=True, training=True)
        if not model.losses(ids, ids):
            raise NotChecked("the model returns no loss")
        if model.tolerance > guesses.CLEARLY:
            model.sharpen()
        self.model, self.ids, self.logits = model, ids, model.logits(ids).cpu().double()  # a GPU may lack float64
        self.ignored = self._ignored_id()
        allowed = self.logits.amin((0, 1)) > guesses.BANNED  # no label is a banned token, or one that the loss ignores
        allowed[[id for id in (*model.profile.special_ids, self.ignored) if 0 <= id < len(allowed)]] = False
        allowed = allowed[: model.profile.vocabulary].nonzero().flatten()
        if not len(allowed):
            raise NotChecked("no token has a usable logit at every position")
        generator = torch.Generator().manual_seed(1)  # with the seed of the ids, they would be their own labels
        draws = torch.randint(len(allowed), (6, *ids.shape), generator=generator, device="cpu")
        self.labels = list(allowed[draws].to(ids.device))
        table = torch.tensor([self._candidates(labels) for labels in self.labels], dtype=torch.float64, device="cpu")
        self.index = int(table.std(0).argmax())  # of several losses, the one that follows the labels
        self.values = table[:, self.index]
        self.tolerance = max(model.tolerance, 1e-4) / 10 * float(self.values.abs().max())

    def _candidates(self, labels: Tensor) -> list[float]:
        return [float(loss.cpu().double().mean()) for loss in self.model.losses(self.ids, labels)]

    def __call__(self, labels: Tensor) -> float:
        return self._candidates(labels)[self.index]

    def _ignored_id(self) -> int:
        self.model.losses(self.ids, self.ids, around=(recording := Recording(self.ids, values=False)))
        found = [op for op in recording.operations if op.name in ("cross_entropy", "nll_loss", "gather")]
        self.terms = sum(op.args[0].numel() for op in found if op.name != "gather" and op.args) / self.logits.numel()
        self.location = (found or recording.operations)[-1].location
        return found[-1].kwargs.get("ignore_index", -100) if found else -100

    @property
    def reads_labels(self) -> bool:
        return bool(self.values.std() != 0)

    def fit(self, logits: Tensor, shift: int, upto: int | None = None) -> Fit | None:
        """The straight line from the right loss to the model's, if there is one."""
        labels = self.labels if self.reads_labels else [self.ids]
        terms = torch.stack([cross_entropy(logits, each, shift)[:, :upto] for each in labels])
        right, count = terms.mean((1, 2)), terms[0].numel()
        if not self.reads_labels:  # the model takes its labels from its input
            return Fit(shift, 1, 0, count) if abs(right[0] - self.values[0]) < self.tolerance else None
        low, high = right.argmin(), right.argmax()
        scale = (self.values[high] - self.values[low]) / (right[high] - right[low])
        extra = self.values - scale * right
        if extra.max() - extra.min() < min(self.tolerance, 0.05 * float(self.values.std())):
            return Fit(shift, float(scale), float(extra.mean()), count)
        return None

    def as_cross_entropy(self) -> Fit | None:
        """Labels may come shifted already, as in nanoGPT, or be shifted inside, as in transformers."""
        return self.fit(self.logits, 0) or self.fit(self.logits, 1) or self.fit(self.logits, 0, upto=-1)

    def is_smoothed(self, fit: Fit) -> bool:
        """Label smoothing moves a share of each label's weight to the whole vocabulary."""
        uniform = -self.logits.log_softmax(-1)[:, : self.ids.size(1) - fit.shift].mean()
        return 0.5 <= fit.scale < 1 and bool(fit.extra > 0.98 * (1 - fit.scale) * uniform)

    def lacks_the_softmax(self, fit: Fit) -> bool:
        normaliser = float(self.logits.logsumexp(-1)[:, : self.ids.size(1) - fit.shift].mean())
        return abs(normaliser) > 0.01 and math.isclose(fit.extra, -normaliser, rel_tol=0.01)

    def defies_custom(self, fit: Fit) -> str | None:
        """Only the batches can tell whether the shift is right, but the parameters' names give a hint."""
        call = self.model.convention.call
        if self.model.adapter.batches is not None or self.model.adapter.loss is not None or call.source:
            return None
        if fit.shift and call.targets in guesses.USUALLY_SHIFTED:
            return f"the loss shifts `{call.targets}`, which usually come shifted already"
        if not fit.shift and set(guesses.USUALLY_UNSHIFTED) <= call.signature.parameters.keys():
            return "the loss does not shift `labels`, which beside `input_ids` usually come unshifted"
        return None

    def describe(self, fit: Fit) -> str:
        shift = "it shifts the labels itself" if fit.shift else "the labels must come shifted"
        if not fit.scale_is(1):
            return f"cross-entropy with label smoothing of {1 - fit.scale:.2g}; {shift}"
        extra = f" and a further term of {fit.extra:.2g}" if abs(fit.extra) > 0.01 * float(self.values.mean()) else ""
        return f"mean cross-entropy{extra}; {shift}"

    def counts_ignored_labels(self, fit: Fit) -> list[Tensor]:
        """Labels, if there are any, of which some are left out of the sum but still counted in the mean."""
        labels = self.labels[0].clone()
        labels[0, 2:] = self.ignored
        kept = cross_entropy(self.logits, self.labels[0], fit.shift)
        kept[0, 2 - fit.shift :] = 0
        with suppress(Crash):  # it need not take such labels at all
            if self.reads_labels and abs(self(labels) - fit.extra - float(kept.mean())) < 10 * self.tolerance:
                return [labels]
        return []

    def wrong(self, cause: str | None = None, shift: int = 0, labels: Tensor | None = None) -> Verdict:
        if not cause:
            cause = "logits and labels are flattened in different orders, or the loss is not taken from these logits."
            if self.fit(self.logits, 2):
                cause, shift = "the labels are shifted twice.", 1
            for each in (0, 1):
                if self.fit(self.logits.softmax(-1), each):
                    cause, shift = "a softmax comes before cross_entropy, which applies its own.", each
            if not (self.reads_labels or shift or self.model.convention.call.targets or self.model.adapter.loss):
                return NotChecked("the model takes no labels, and the number that it returns may be an auxiliary loss")
            if self.terms > 1.5:
                return NotChecked("the loss scores several sets of logits, as in multi-token prediction")
        labels = (self.labels[0] if self.reads_labels else self.ids) if labels is None else labels
        terms = cross_entropy(self.logits, labels.clamp(min=0), shift)
        right = float(terms[labels.cpu()[:, shift:] != self.ignored].mean())
        lines = [*assignment("a", self.ids), *assignment("labels", labels)]
        lines += [f"loss = run.losses(a, labels)[{self.index}].mean()", f"assert abs(loss - {right:.6f}) < 1e-4"]
        message = f"the loss is {self(labels):.4f} where the cross-entropy of the logits is {right:.4f}"
        return Broken(message, self.location, cause=cause, snippet=self.model.snippet(*lines))
