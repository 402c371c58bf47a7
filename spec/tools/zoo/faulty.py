"""Causal models with something else wrong."""

import random

import torch
import torch.nn.functional as F
from torch import nn

from minillm import Adapter

from . import Cached, E, Positionless, Tiny, Translator, V, breaks, future, mean_loss, text
from .odd import ShiftsItsLabelsAndSmoothsThem


@breaks("deterministic")
class DropoutAlwaysOn(Tiny):
    def attend(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, dropout_p=0.1, is_causal=True)  # here


@breaks("deterministic")
class SkipsALayerByPythonsDice(Tiny):
    def feed(self, x):
        return self.layer(x) * (random.random() < 0.7)  # here


@breaks("deterministic")
class Remembers(Positionless):
    def build(self):
        self.gru, self.state = nn.GRU(E, E, batch_first=True), None

    def mix(self, x):
        x, self.state = self.gru(x, self.state)  # here
        return x


@breaks("deterministic", "warn")
class RemembersOnPurpose(Remembers):
    def reset(self):
        self.state = None


@breaks("deterministic")
class KeepsItsFirstMask(Tiny):
    mask = None

    def weigh(self, scores):
        T = scores.size(-1)
        self.mask = future(T, scores.device) if self.mask is None else self.mask
        return scores.masked_fill(self.mask[:T, :T], -torch.inf).softmax(-1)  # here


@breaks("finite")
class NoKeyForLeadingPadding(Tiny):
    def forward(self, ids):
        self.blocked = future(ids.size(1), ids.device) | (ids == 7)[:, None, None]
        return self.logits(ids)

    def weigh(self, scores):
        return scores.masked_fill(self.blocked, -torch.inf).softmax(-1)  # here


@breaks("finite")
class SoftmaxThatOverflows(Tiny):
    def weigh(self, scores):
        powers = scores.masked_fill(future(scores.size(-1), scores.device), -torch.inf).exp()  # here
        return powers / powers.sum(-1, keepdim=True)


@breaks("finite")
class RootOfANegativeInTheOtherBranch(Tiny):
    def feed(self, x):
        roots = x.sqrt()  # here
        return self.layer(torch.where(x > 0, roots, x))


@breaks("logits")
class ReturnsProbabilities(Tiny):
    def forward(self, ids):
        return self.logits(ids).softmax(-1)  # here


@breaks("logits")
class TwoSoftmaxes(Tiny):
    def forward(self, ids):
        probabilities = self.logits(ids).softmax(-1)  # here
        return probabilities.log_softmax(-1)


@breaks("registered")
class LayersInAList(Tiny):
    def build(self):
        self.layers = [nn.Sequential(nn.Linear(E, E), nn.Dropout())]  # here

    def feed(self, x):
        return self.layers[0].to(x.device)(self.layer(x))


@breaks("registered")
class LayerBuiltInForward(Tiny):
    def feed(self, x):
        return nn.Linear(E, E, device=x.device)(self.layer(x))  # here


@breaks("gradients")
class LastLayerSkipped(Tiny):
    def build(self):
        self.layers = nn.ModuleList([nn.Linear(E, E), nn.Linear(E, E)])  # here

    def feed(self, x):
        return self.layers[0](self.layer(x))


@breaks("gradients")
class SkippedLayerNamedLikeAnExpert(Tiny):
    def build(self):
        self.experts = nn.ModuleList([nn.Linear(E, E), nn.Linear(E, E)])  # here

    def feed(self, x):
        return self.experts[0](self.layer(x))


@breaks("gradients")
class LayerNeverCalled(Tiny):
    def build(self):
        self.last_norm = nn.LayerNorm(E)  # here


@breaks("gradients")
class ResultDropped(Tiny):
    def feed(self, x):
        self.layer(x)
        return x.tanh()


@breaks("gradients", "warn")
class LayerInABranchNotTaken(Tiny):
    def build(self):
        self.cross = nn.Linear(E, E)  # here

    def feed(self, x, memory=None):
        return self.layer(x if memory is None else x + self.cross(memory))


@breaks("gradients", "warn")
class SecondOutputUnused(Tiny):
    class Pooling(nn.Module):
        def __init__(self):
            super().__init__()
            self.main, self.pooler = nn.Linear(E, E), nn.Linear(E, E)

        def forward(self, x):
            return self.main(x), self.pooler(x[:, 0])

    def build(self):
        self.layer = self.Pooling()

    def feed(self, x):
        return self.layer(x)[0]


@breaks("gradients", "warn")
class UnderNoGrad(Tiny):
    @torch.no_grad()
    def feed(self, x):
        return self.layer(x)


@breaks("gradients")
class Detached(Tiny):
    def attend(self, q, k, v):
        return super().attend(q, k, v).detach()  # here


@breaks("gradients")
class OverwritesWhatBackwardNeeds(Tiny):
    def feed(self, x):
        x = self.layer(x).sigmoid()
        x += 1  # here
        return x


@breaks("ties")
class TiedByACopy(Tiny):
    def build(self):
        nn.init.normal_(self.embedding.weight, std=0.02)
        self.head.weight = nn.Parameter(self.embedding.weight.clone())  # here


@breaks("ties")
class TiedByACopyBesideAMaskOnTheCPU(TiedByACopy):
    def __init__(self):
        super().__init__()
        self.blocked = future(self.context)

    def weigh(self, scores):
        T = scores.size(-1)
        return scores.masked_fill(self.blocked[:T, :T].to(scores.device), -torch.inf).softmax(-1)


@breaks("ties")
class TiedThroughData(Tiny):
    def build(self):
        self.embedding.weight.data = self.head.weight.data  # here


@breaks("ties", "warn")
class TiedUnderAnotherName(Tiny):
    def build(self):
        self.head_weight = self.embedding.weight  # here


@breaks("ties")
class TiedButDetached(Tiny):
    def build(self):
        self.head = nn.Identity()

    def forward(self, ids):
        return 0.1 * self.logits(ids) @ self.embedding.weight.detach().T  # here


class WithALoss(Tiny):
    def forward(self, ids, labels=None):
        logits = self.logits(ids)
        return logits, None if labels is None else self.loss(logits, labels)


@breaks("loss")
class SoftmaxBeforeCrossEntropy(WithALoss):
    def loss(self, logits, labels):
        return F.cross_entropy(logits.softmax(-1).mT, labels)  # here


@breaks("loss")
class NoSoftmaxBeforeNLL(WithALoss):
    def loss(self, logits, labels):
        return F.nll_loss(logits.mT, labels)  # here


@breaks("loss")
class ShiftedTwice(WithALoss):
    def loss(self, logits, labels):
        return F.cross_entropy(logits[:, :-2].mT, labels[:, 2:])  # here


@breaks("loss")
class ShiftedAcrossRows(WithALoss):
    def loss(self, logits, labels):
        return F.cross_entropy(logits.flatten(0, 1)[:-1], labels.flatten()[1:])  # here


@breaks("loss")
class ViewedNotTransposed(WithALoss):
    def loss(self, logits, labels):
        return F.cross_entropy(logits.view(len(logits), V, -1), labels)  # here


@breaks("loss")
class IgnoredLabelsCounted(WithALoss):
    def loss(self, logits, labels):
        return F.cross_entropy(logits.mT, labels, reduction="none").mean()  # here


@breaks("loss")
class ScoresEachTokenAgainstItself(Tiny):
    def forward(self, ids):
        logits = self.logits(ids)
        return logits, F.cross_entropy(logits.mT, ids)  # here


@breaks("loss")
class LossMethodDividesByTheWrongCount(Tiny):
    def loss(self, ids, labels):
        return F.cross_entropy(self(ids)[:, :-1].mT, labels[:, 1:], reduction="sum") / labels.numel()  # here


@breaks("loss", "warn")
class SummedLoss(WithALoss):
    def loss(self, logits, labels):
        return mean_loss(logits, labels, reduction="sum")


@breaks("loss", "warn")
class ShiftsItsTargets(Tiny):
    def forward(self, ids, targets=None):
        logits = self.logits(ids)
        return logits, None if targets is None else mean_loss(logits[:, :-1], targets[:, 1:])


@breaks("labels")
def unshifted_batches():
    return Adapter(Tiny(), batches=[(text(), text())])


@breaks("labels")
def shifted_by_batches_and_loss():
    return Adapter(ShiftsItsLabelsAndSmoothsThem(), batches=[(text()[:, :-1], text()[:, 1:])])


@breaks("labels")
def labels_that_wrap_round():
    return Adapter(Tiny(), batches=[(text(), text().roll(-1, 1))])


@breaks("cache")
def cache_restarts_positions():
    class Restarts(Cached):
        def place(self, start, ids):
            return self.positions(torch.arange(ids.size(1), device=ids.device))  # here

    model = Restarts()
    return Adapter(model, cached=model.step)


@breaks("cache")
def cache_right_for_one_token_only():
    class Unmasked(Cached):
        def attend_after(self, start, q, k, v):
            return F.scaled_dot_product_attention(q, k, v, is_causal=start == 0)  # here

    model = Unmasked()
    return Adapter(model, cached=model.step)


@breaks("cache")
def cache_ignores_a_long_window():
    class Windowed(Cached):
        context = 1024

        def attend_after(self, start, q, k, v):
            blocked = future(k.size(2), q.device)
            too_old = blocked.triu(512).T if start == 0 else torch.zeros_like(blocked)
            return F.scaled_dot_product_attention(q, k, v, ~(blocked | too_old)[start:])  # here

    model = Windowed()
    return Adapter(model, cached=model.step)


@breaks("source")
def decoder_that_ignores_its_source():
    class Deaf(Translator):
        def decode(self, x, state):
            return super().decode(x, state * 0)

    model = Deaf()
    return Adapter(model, seq2seq=model)


@breaks("scale", "warn")
class ScaledByTheModelsWidth(Tiny):
    def attend(self, q, k, v):
        scores = q @ k.mT * E**-0.5  # here
        return self.weigh(scores) @ v


@breaks("first loss", "warn")
class TiedToUnitVariance(Tiny):
    def build(self):
        self.head.weight = self.embedding.weight  # here


@breaks("first loss", "warn")
class SureOfItsOwnInput(Tiny):
    def forward(self, ids, targets=None):
        logits = self.logits(ids) + 100 * F.one_hot(ids, V)
        return logits, None if targets is None else mean_loss(logits, targets)


@breaks("sharing", "warn")
class OneLayerTwice(Tiny):
    def build(self):
        self.layer = nn.Sequential(*[nn.Linear(E, E)] * 2)  # here
