"""Faults of structure, positions, padding and shape, each near a correct design that resembles it."""

from copy import deepcopy

import torch
import torch.nn.functional as F
from torch import nn

from minillm import Adapter

from . import Cached, D, E, H, Tiny, Translator, V, breaks, correct, future, mean_loss

# Structure


@breaks("residuals")
class NoResidualRoundAttention(Tiny):
    def logits(self, ids):
        x = self.mix(self.embed(ids))
        return self.head(x + self.feed(x))


@correct
class Widening(Tiny):
    def build(self):
        self.layer, self.narrowing = nn.Linear(E, 4 * E), nn.Linear(4 * E, E)

    def feed(self, x):
        return self.narrowing(self.layer(x).relu())


@breaks("residuals")
class StaleResidual(Widening):
    def logits(self, ids):
        x = self.embed(ids)
        return self.head(x + self.feed(x + self.mix(x)))  # here


@correct
class ParallelBlock(Widening):
    def logits(self, ids):
        x = self.embed(ids)
        return self.head(x + self.mix(x) + self.feed(x))


class OverwritesItsInput(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.layer = nn.LayerNorm(E), nn.Linear(E, E)

    def forward(self, x):
        x = self.norm(x)
        return x + self.layer(x).tanh()


@breaks("residuals", "warn")
class ResidualOfTheNormalisedInput(Tiny):
    def build(self):
        self.layer = OverwritesItsInput()


@correct
class TwoBlocks(Tiny):
    def build(self):
        self.upper, self.final = Tiny(), nn.LayerNorm(E)
        del self.upper.embedding, self.upper.positions, self.upper.head, self.upper.layer, self.layer

    def blocks(self, ids):
        x = self.embed(ids)
        x = x + self.mix(x)
        return x + self.upper.mix(x)

    def logits(self, ids):
        return self.head(self.final(self.blocks(ids)))


@breaks("norms", "warn")
class NoFinalNorm(TwoBlocks):
    def build(self):
        super().build()
        del self.final

    def logits(self, ids):
        return self.head(self.blocks(ids))  # here


@breaks("sharing", "warn")
class OneNormForTwoSublayers(Tiny):
    def feed(self, x):
        return self.layer(self.norm(x)).tanh()  # here


@breaks("dropout", "warn")
class ForgottenDropout(Tiny):
    def build(self):
        self.dropout = nn.Dropout(0.1)  # here


@correct
class DropoutInAMethod(ForgottenDropout):
    def feed(self, x):
        return self.dropout(self.layer(x).tanh())


@breaks("dropout", "warn")
class DropoutTwice(DropoutInAMethod):
    def feed(self, x):
        return self.dropout(super().feed(x))  # here


@breaks("dropout", "warn")
class DropoutOnTheLogits(ForgottenDropout):
    def forward(self, ids):
        return self.dropout(self.logits(ids))  # here


@breaks("dropout", "warn")
class RateTakenForTheShareThatIsKept(DropoutInAMethod):
    def build(self):
        self.dropout = nn.Dropout(0.9)  # here


@breaks("sharing", "warn")
class OneNormBesideALayerThatIsUsedTwice(Tiny):
    def feed(self, x):
        x = self.norm(x)  # here
        return self.layer(x) * self.layer(x).sigmoid()


@breaks("activations")
class NoActivation(Widening):
    def feed(self, x):
        hidden = F.dropout(self.layer(x), 0.1, self.training)
        hidden.relu()
        return self.narrowing(hidden)  # here


@correct
class LowRank(Tiny):
    def build(self):
        self.layer = nn.Sequential(nn.Linear(E, 2), nn.Linear(2, E))


class WrittenNorm(nn.Module):
    def __init__(self, power):
        super().__init__()
        self.gain, self.power = nn.Parameter(torch.ones(E)), power

    def forward(self, x):
        return self.gain * x / (x.square().mean(-1, keepdim=True) + 1e-6) ** self.power


@correct
class NormByHand(Tiny):
    def build(self):
        self.norm = WrittenNorm(0.5)


@breaks("norms")
class NormWithoutTheRoot(Tiny):
    def build(self):
        self.norm = WrittenNorm(1)


class UnbiasedNorm(WrittenNorm):
    def forward(self, x):
        return self.gain * (x - x.mean(-1, keepdim=True)) / (x.var(-1, keepdim=True) + 1e-5) ** self.power


@breaks("norms", "warn")
class VarianceOfASample(Tiny):
    def build(self):
        self.norm = UnbiasedNorm(0.5)


@breaks("norms")
class EpsilonOfAHundredThousand(Tiny):
    def build(self):
        self.norm = nn.LayerNorm(E, eps=1e5)


@correct
class SoftmaxByHand(Tiny):
    def weigh(self, scores):
        scores = scores.masked_fill(future(scores.size(-1), scores.device), -torch.inf)
        powers = (scores - scores.amax(-1, keepdim=True)).exp()
        return powers / powers.sum(-1, keepdim=True)


@breaks("gradients")
class SoftmaxByHandDividesInPlace(Tiny):
    def weigh(self, scores):
        scores.masked_fill_(future(scores.size(-1), scores.device), -torch.inf)
        powers = (scores - scores.amax(-1, keepdim=True)).exp()
        powers /= powers.sum(-1, keepdim=True)  # here
        return powers


@breaks("scale", "warn")
class UnscaledBehindASoftmaxByHand(SoftmaxByHand):
    def attend(self, q, k, v):
        return self.weigh(q @ k.mT) @ v  # here


@breaks("attention")
class SoftmaxOverTheHeads(Tiny):
    def attend(self, q, k, v):
        weights = (q @ k.mT / D**0.5).softmax(1)  # here
        return (weights * ~future(q.size(2), q.device)) @ v


@breaks("attention")
class ScaledAfterTheSoftmax(Tiny):
    def attend(self, q, k, v):
        return self.weigh(q @ k.mT) / D**0.5 @ v


@correct
class LinearAttention(Tiny):
    def attend(self, q, k, v):
        return (q.sigmoid() @ k.sigmoid().mT).tril() @ v


@breaks("heads")
class ScoresAveragedOverTheHeads(Tiny):
    def weigh(self, scores):
        return super().weigh(scores.mean(1, keepdim=True).expand_as(scores))


@correct
class OneKeyHead(Tiny):
    def attend(self, q, k, v):
        return super().attend(q, k.mean(1, keepdim=True), v.mean(1, keepdim=True))


class Grouped(Tiny):
    def split(self, x):
        return x.unflatten(-1, (4, -1)).transpose(1, 2)

    def attend(self, q, k, v):
        return F.scaled_dot_product_attention(
            q, self.shared(k[:, :2] + k[:, 2:]), self.shared(v[:, :2]), is_causal=True
        )


@correct
class NeighboursShareAKey(Grouped):
    def shared(self, x):
        return x.repeat_interleave(2, dim=1)


@breaks("groups", "warn")
class KeysTiled(Grouped):
    def shared(self, x):
        return x.repeat(1, 2, 1, 1)  # here


@correct
class GroupsByEinsum(Grouped):
    def attend(self, q, k, v):
        scores = self.scores(q.unflatten(1, (2, 2)), k[:, :2] + k[:, 2:]) / q.size(-1) ** 0.5
        return (self.weigh(scores) @ (v[:, :2] + v[:, 2:])[:, :, None]).expand(-1, -1, 2, -1, -1).flatten(1, 2)

    def scores(self, q, k):
        return torch.einsum("bhgtd,bhsd->bhgts", q, k)


@breaks("groups", "warn")
class GroupsAddedUp(GroupsByEinsum):
    def scores(self, q, k):
        return torch.einsum("bhgtd,bhsd->bhts", q, k)[:, :, None]  # here


@breaks("zero gradients")
class KeysForValues(Tiny):
    def attend(self, q, k, v):
        return super().attend(q, k, k)


@breaks("zero gradients")
class BackwardStateAtTheWrongEnd(Translator):
    def __init__(self):
        super().__init__()
        self.encoder = nn.GRU(E, E // 2, batch_first=True, bidirectional=True)

    def forward(self, source, target):
        outputs, _ = self.encoder(self.embedding(source))  # here
        return self.head(self.decode(self.embedding(target), outputs[None, :, -1].contiguous()))


@breaks("deterministic")
class DropoutAlwaysOnTheEmbeddings(Tiny):
    def embed(self, ids):
        return F.dropout(super().embed(ids), 0.1)  # here


# Positions


@breaks("positions", "warn")
class OnePositionForAll(Tiny):
    def embed(self, ids):
        return self.embedding(ids) + self.positions(torch.zeros_like(ids))


@correct
class Sinusoids(Tiny):
    def build(self):
        del self.positions

    def table(self, places, pairs):
        angles = places / 10_000 ** (2 * pairs / E)
        return torch.cat([angles.sin(), angles.cos()], -1)

    def embed(self, ids):
        places, pairs = (torch.arange(size, device=ids.device) for size in (ids.size(1), E // 2))
        return self.embedding(ids) + self.table(places[:, None], pairs)


@breaks("sinusoids", "warn")
class CosinesOfOtherFrequencies(Sinusoids):
    def table(self, places, pairs):
        return torch.cat(
            [super().table(places, pairs)[:, : E // 2], super().table(places, pairs + 0.5)[:, E // 2 :]], -1
        )


@breaks("sinusoids", "warn")
class WavesThatGetFaster(Sinusoids):
    def table(self, places, pairs):
        return super().table(places, -pairs)


@breaks("sinusoids", "warn")
class ExponentDoubledTwice(Sinusoids):
    def table(self, places, pairs):
        return super().table(places, 2 * pairs)


@correct
class Rotary(Tiny):
    speeds = (1, 0.1, 1, 0.1)

    def build(self):
        del self.positions

    def embed(self, ids):
        return self.embedding(ids)

    def turn(self, x):
        angles = torch.arange(x.size(2), device=x.device)[:, None] * x.new_tensor(self.speeds)
        return x * angles.cos() + torch.cat([-x[..., 2:], x[..., :2]], -1) * angles.sin()

    def attend(self, q, k, v):
        return super().attend(self.turn(q), self.turn(k), v)


@correct
class PartlyRotary(Rotary):
    speeds = (1, 0, 1, 0)


@correct
class GainAfterTheRotation(Rotary):
    def build(self):
        self.positions = nn.LayerNorm(D)

    def turn(self, x):
        return self.positions(super().turn(x))


@breaks("sinusoids", "warn")
class ExponentNotDividedByTheWidth(Rotary):
    speeds = (1, 10_000**-2, 1, 10_000**-2)


@breaks("positions")
class AnglesForNeighboursAndPartnersFromHalves(Rotary):
    speeds = (1, 1, 0.1, 0.1)


@breaks("positions")
class OnlyQueriesRotated(Rotary):
    def attend(self, q, k, v):
        return Tiny.attend(self, self.turn(q), k, v)


@breaks("sinusoids", "warn")
class EveryPairTurnsAlike(Rotary):
    speeds = (1,) * E

    def split(self, x):
        return x[:, None]

    def turn(self, x):
        angles = torch.arange(x.size(2), device=x.device)[:, None] * x.new_tensor(self.speeds)
        return x * angles.cos() + torch.cat([-x[..., E // 2 :], x[..., : E // 2]], -1) * angles.sin()


@breaks("positions", "warn")
class ValuesRotated(Rotary):
    def attend(self, q, k, v):
        return super().attend(q, k, self.turn(v))


@breaks("positions", "warn")
class RotatedBeforeTheProjections(Rotary):
    def embed(self, ids):
        return self.merge(self.turn(self.split(self.embedding(ids))))

    def attend(self, q, k, v):
        return Tiny.attend(self, q, k, v)


# Padding


@correct
class Masked(Tiny):
    def forward(self, ids, attention_mask=None, position_ids=None):
        self.real = torch.ones_like(ids) if attention_mask is None else attention_mask
        self.places = torch.arange(ids.size(1), device=ids.device) if position_ids is None else position_ids
        return self.logits(ids)

    def embed(self, ids):
        return self.embedding(ids) + self.positions(self.places)

    def weigh(self, scores):
        return super().weigh(scores.masked_fill(self.real[:, None, None] == 0, -1e9))


@correct
class MaskedWhereTrue(Masked):
    def forward(self, ids, key_padding_mask=None, position_ids=None):
        return super().forward(ids, None if key_padding_mask is None else ~key_padding_mask, position_ids)


@breaks("padding")
class MaskIgnored(Masked):
    def weigh(self, scores):
        return scores.masked_fill(future(scores.size(-1), scores.device), -torch.inf).softmax(-1)  # here


@breaks("padding", "warn")
class PositionsCountThePadding(Masked):
    def forward(self, ids, attention_mask=None):
        return super().forward(ids, attention_mask)


@breaks("padding", "warn")
class EncoderReadsItsPadding(Translator):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(V, E, padding_idx=0)


@correct
class LossIgnoresItsPadding(Tiny):
    def build(self):
        self.pad_id = 0

    def forward(self, ids, targets=None):
        logits = self.logits(ids)
        return logits if targets is None else (logits, self.score(logits, targets))

    def score(self, logits, targets):
        return mean_loss(logits, targets, ignore_index=self.pad_id)


@breaks("padded loss", "warn")
class LossCountsItsPadding(LossIgnoresItsPadding):
    def score(self, logits, targets):
        return mean_loss(logits, targets)


# Shapes and conventions


@breaks("shapes")
class OneRowOnly(Tiny):
    def merge(self, x):
        return x.transpose(1, 2).reshape(1, x.size(2), H * D)  # here


@breaks("shapes")
class PositionsNotCut(Tiny):
    def embed(self, ids):
        return self.embedding(ids) + self.positions.weight.expand(len(ids), ids.size(1), E)  # here


@correct
class DecoderWithOtherNames(Translator):
    def forward(self, question, so_far):
        return super().forward(question, so_far)


@correct
class ReturnsItsCache(Cached):
    def forward(self, ids, past_key_values=None, use_cache=False):
        logits, cache = self.step(ids, past_key_values)
        return (logits, cache) if use_cache else logits


@breaks("cache")
class PositionsRestartInItsOwnCache(ReturnsItsCache):
    def place(self, start, ids):
        return super().place(0, ids)


@breaks("cache")
class FillsItsCacheInPlaceAndRestarts(Cached):
    def new_cache(self):
        return []

    def forward(self, ids, cache=None):
        logits, kept = self.step(ids, cache)
        if cache is not None:
            cache[:] = kept
        return logits

    def place(self, start, ids):
        return super().place(0, ids)


@correct
def with_an_equal_reference():
    model = SoftmaxByHand()
    reference = Tiny()
    reference.load_state_dict(model.state_dict())
    return Adapter(model, reference=reference)


@breaks("reference")
def with_another_activation_than_its_reference():
    model = Tiny()
    reference = deepcopy(model)
    model.feed = lambda x: model.layer(x).relu()  # here
    return Adapter(model, reference=reference)


@correct
class AsManyRowsAsPositions(Translator):
    def forward(self, source, target):
        assert len(target) == target.size(1) > 3
        return super().forward(source, target)


@correct
class LengthsOfBothSides(Translator):
    def forward(self, x, x_lengths, y, y_lengths):
        state = self.encoder(self.embedding(x).narrow(1, 0, int(x_lengths.max())))[1]
        return self.head(self.decode(self.embedding(y).narrow(1, 0, int(y_lengths.max())), state))
