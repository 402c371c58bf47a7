"""Models that let one position, or one row, see what it must not."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

from minillm import Adapter

from . import Adder, D, E, H, Positionless, Tiny, Translator, breaks, future


@breaks("causal")
class NoMaskBehindZeros(Tiny):
    def build(self):
        nn.init.zeros_(self.output.weight)

    def weigh(self, scores):
        return scores.softmax(-1)  # here


@breaks("causal")
class MaskOffByOne(Tiny):
    def weigh(self, scores):
        scores = scores.masked_fill(future(scores.size(-1), scores.device).triu(2), -torch.inf)
        return scores.softmax(-1)  # here


@breaks("causal")
class MaskAfterTheSoftmax(Tiny):
    def weigh(self, scores):
        weights = scores.softmax(-1)  # here
        return weights.tril()


@breaks("causal")
class SoftmaxOverTheQueries(Tiny):
    def weigh(self, scores):
        return scores.masked_fill(future(scores.size(-1), scores.device), -torch.inf).softmax(-2)  # here


@breaks("causal")
class FloatMaskOfOnes(Tiny):
    def attend(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, (~future(q.size(2), q.device)).to(q))  # here


@breaks("causal")
class FilledWithMinusTenThousand(Tiny):
    def weigh(self, scores):
        scores = scores.masked_fill(future(scores.size(-1), scores.device), -1e4)  # here
        return scores.softmax(-1)


@breaks("causal")
class MaskedOnlyInEvaluation(Tiny):
    def attend(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=not self.training)  # here


@breaks("causal")
class UnmaskedOnlyInTrainingAtOneLength(Tiny):
    def attend(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=not (self.training and q.size(2) == 13))  # here


@breaks("causal")
class DropoutBeforeTheSoftmax(Tiny):
    def attend(self, q, k, v):
        scores = (q @ k.mT / D**0.5).masked_fill(future(q.size(2), q.device), -1e9)
        return F.dropout(scores, 0.1, self.training).softmax(-1) @ v  # here


@breaks("causal")
class UnmaskedWhenAGradientIsWanted(Tiny):
    def attend(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=not q.requires_grad)  # here


@breaks("causal")
class MaskRunsOut(Tiny):
    context = 700

    def attend(self, q, k, v):
        blocked = future(q.size(2), q.device)
        return F.scaled_dot_product_attention(q, k, v, ~(blocked ^ blocked.triu(600)))  # here


@breaks("causal")
class OneWrongCell(Tiny):
    context = 64

    def weigh(self, scores):
        blocked = future(64, scores.device)
        blocked[41, 42] = False
        return scores.masked_fill(blocked[: scores.size(-1), : scores.size(-1)], -torch.inf).softmax(-1)  # here


@breaks("causal")
class UnmaskedAtOneLength(Tiny):
    def attend(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=q.size(2) != E)  # here


@breaks("causal")
class HeadsSplitByAReshape(Tiny):
    def split(self, x):
        return x.reshape(len(x), H, -1, D)  # here


@breaks("causal")
class HeadsMergedByAReshape(Tiny):
    def merge(self, x):
        return x.reshape(len(x), -1, E)  # here


@breaks("causal")
class AMillionthOfTheMean(Tiny):
    def feed(self, x):
        mean = x.mean(1, keepdim=True)  # here
        return self.layer(x) + 1e-6 * mean


@breaks("causal")
class BatchNorm(Tiny):
    def build(self):
        self.batch_norm = nn.BatchNorm1d(E)

    def feed(self, x):
        return self.batch_norm(self.layer(x).mT).mT  # here


@breaks("causal")
class ShiftThatWrapsRound(Tiny):
    def feed(self, x):
        return self.layer(x.roll(1, dims=1))  # here


@breaks("causal")
class ExpertsChooseTheirTokens(Tiny):
    def feed(self, x):
        chosen = x[..., :1].topk(min(4, x.size(1)), dim=1).indices  # here
        return self.layer(x) * torch.zeros_like(x[..., :1]).scatter(1, chosen, 1)


@breaks("causal")
class CentredConvolution(Positionless):
    def build(self):
        self.conv = nn.Conv1d(E, E, 3, padding=1)

    def mix(self, x):
        return self.conv(x.mT).mT  # here


@breaks("causal")
class BidirectionalAndSequenceFirst(Positionless):
    def build(self):
        self.gru = nn.GRU(E, E // 2, bidirectional=True)

    def mix(self, x):
        return self.gru(x)[0]  # here


@breaks("causal")
class LogSoftmaxOverTime(Tiny):
    def forward(self, ids):
        return self.logits(ids).log_softmax(1)  # here


@breaks("causal", "warn")
class UnmaskedButLastPositionOnly(Tiny):
    def weigh(self, scores):
        return scores.softmax(-1)  # here

    def forward(self, ids):
        return self.logits(ids)[:, -1]


@breaks("causal")
def decoder_that_pools():
    class Pooling(Translator):
        def decode(self, x, state):
            return super().decode(x + x.amax(1, keepdim=True), state)  # here

    model = Pooling()
    return Adapter(model, seq2seq=model)


@breaks("causal")
class FedItsOwnLabel(Adder):
    def fed_at(self, step, labels):
        return labels[:, step]  # here


@breaks("causal")
def fed_its_own_label_after_the_start_token():
    class Late(Adder):
        def fed_at(self, step, labels):
            return labels[:, step] if step else super().fed_at(step, labels)

    model = Late()
    return Adapter(model, seq2seq=lambda source, labels: model(source, labels), context=4)


@breaks("causal")
class UnmaskedAndExitsOnLongInput(Tiny):
    def weigh(self, scores):
        return sys.exit() if scores.size(-1) > 9 else scores.softmax(-1)  # here


@breaks("causal")
class SmallLeakInBfloat16(Tiny):
    def feed(self, x):
        mean = x.mean(1, keepdim=True)  # here
        return (self.layer(x) + 0.007 * mean).to(torch.bfloat16).to(x)


@breaks("rows")
class AttentionWithoutBatchFirst(Tiny):
    def build(self):
        del self.norm, self.qkv, self.output
        self.attention = nn.MultiheadAttention(E, H)

    def mix(self, x):
        return self.attention(x, x, x, attn_mask=future(len(x), x.device))[0]  # here


@breaks("rows", "warn")
class GRUWithoutBatchFirst(Positionless):
    """But for its comment it is a correct sequence-first model."""

    def build(self):
        self.gru = nn.GRU(E, E)

    def forward(self, ids):  # (B, T)
        return self.head(self.gru(self.embedding(ids))[0])  # here


@breaks("rows")
class PositionsCutToTheBatch(Tiny):
    def embed(self, ids):
        return self.embedding(ids) + self.positions.weight[: len(ids), None]  # here


@breaks("rows")
class CentredOverTheBatchInTraining(Tiny):
    def feed(self, x):
        return self.layer(x - x.mean(0) if self.training else x)  # here


@breaks("past")
class OnlyTheDiagonal(Tiny):
    def weigh(self, scores):
        blocked = future(scores.size(-1), scores.device)
        return scores.masked_fill(blocked | blocked.T, -torch.inf).softmax(-1)  # here


@breaks("prefix")
class ScaledByTheLength(Tiny):
    def attend(self, q, k, v):
        return self.weigh(q @ k.mT / k.size(2) ** 0.5) @ v  # here


@breaks("prefix")
class PositionsFromTheEnd(Tiny):
    def embed(self, ids):
        return self.embedding(ids) + self.positions.weight[-ids.size(1) :]  # here
