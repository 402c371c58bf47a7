"""Correct models that could be mistaken for broken ones. None may get a failure or a warning."""

import sys
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from minillm import Adapter

from . import Adder, Cached, D, E, H, Positionless, Tiny, Translator, V, correct, future, mean_loss, text

# Calling conventions


@correct
class StatesThenLogits(Tiny):
    def forward(self, ids):
        return self.embed(ids), self.logits(ids)


@correct
class InAMapping(Tiny):
    def forward(self, ids):
        return {"states": self.embed(ids), "logits": self.logits(ids)}


@correct
class AsAnAttribute(Tiny):
    def forward(self, ids):
        return SimpleNamespace(logits=self.logits(ids))


@correct
class ClassesInTheMiddle(Tiny):
    def forward(self, ids):
        return self.logits(ids).transpose(1, 2)


@correct
class FlattenedTimeFirst(Tiny):
    def forward(self, ids):
        return self.logits(ids).transpose(0, 1).flatten(0, 1)


@correct
class LastPositionOnly(Tiny):
    def forward(self, ids):
        return self.logits(ids)[:, -1]


@correct
class LastPositionOfACroppedWindow(Tiny):
    def forward(self, ids):
        return self.logits(ids[:, -self.context :])[:, -1:]


@correct
class LastUnlessGivenTargets(Tiny):
    def forward(self, ids, targets=None):
        logits = self.logits(ids)
        return (logits[:, [-1]], None) if targets is None else (logits, mean_loss(logits, targets, ignore_index=-1))


@correct
class SequenceFirstWithAState(Positionless):
    def build(self):
        self.lstm = nn.LSTM(E, E, 2, dropout=0.5)

    def init_hidden(self, bsz):
        return self.head.weight.new_zeros(2, bsz, E), self.head.weight.new_zeros(2, bsz, E)

    def forward(self, ids, hidden):
        x, hidden = self.lstm(self.embedding(ids), hidden)
        return self.head(x).view(-1, V).log_softmax(1), hidden


@correct
class StateMadeFromTheFirstWeight(Positionless):
    def build(self):
        self.gru = nn.GRU(E, E, batch_first=True)

    def init_state(self, b_size=1):
        return next(self.parameters()).data.new_zeros(1, b_size, E)

    def forward(self, ids, state):
        return self.head(self.gru(self.embedding(ids), state)[0])


@correct
class Talkative(Tiny):
    def forward(self, ids, batch_idx, epoch):
        print(batch_idx, epoch)
        return self.logits(ids)


@correct
class FixedLength(Tiny):
    def embed(self, ids):
        assert ids.size(1) == self.context, "it takes whole windows only"
        return self.embedding(ids) + self.positions.weight.expand(len(ids), *ids.shape[1:], E)


@correct
class InChunksOfEight(Tiny):
    context = 32

    def forward(self, ids):
        if ids.size(1) % 8:
            raise ValueError("the length must be a multiple of 8")
        return self.logits(ids)


@correct
class OneHot(Positionless):
    def build(self):
        self.embedding, self.gru = nn.Identity(), nn.GRU(V, E, batch_first=True)

    def mix(self, ids):
        return self.gru(F.one_hot(ids, V).to(self.head.weight))[0]


# Architectures


@correct
class Experts(Tiny):
    """Rounding differs with the number of tokens that an expert gets, and the last expert gets none."""

    def build(self):
        self.layer = nn.Linear(E, 4)
        self.layer.bias.data[-1] = -100
        self.branches = nn.ModuleList(
            nn.Sequential(nn.Linear(E, 64), nn.GELU(), nn.Dropout(), nn.Linear(64, E)) for _ in range(4)
        )

    def feed(self, x):
        weight, choice = self.layer(x).softmax(-1).max(-1, keepdim=True)
        result = torch.zeros_like(x)
        for index in choice.unique().tolist():
            result[choice[..., 0] == index] = self.branches[index](x[choice[..., 0] == index])
        return weight * result


@correct
def experts_in_bfloat16():
    return Experts().bfloat16()


@correct
class WindowOfTwo(Tiny):
    def weigh(self, scores):
        return super().weigh(scores.masked_fill(future(scores.size(-1), scores.device).triu(2).T, -torch.inf))


@correct
class Alibi(Tiny):
    def build(self):
        del self.positions

    def embed(self, ids):
        return self.embedding(ids)

    def weigh(self, scores):
        places = torch.arange(scores.size(-1), device=scores.device)
        return super().weigh(scores - 0.5 * (places[:, None] - places))


@correct
class RotaryAndScaledEarly(Alibi):
    def attend(self, q, k, v):
        angles = torch.arange(q.size(2), device=q.device)[:, None] * torch.tensor([1, 0.1] * 2, device=q.device)
        q, k = (x * angles.cos() + torch.cat([-x[..., 2:], x[..., :2]], -1) * angles.sin() for x in (q / D**0.5, k))
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=1)


@correct
class PaddedAndFilledWithMinusABillion(Tiny):
    """A query that is padding has no key at all, and so attends to everything. That is no leak."""

    def forward(self, ids):
        self.blocked = future(ids.size(1), ids.device) | (ids == 0)[:, None, None]
        return self.logits(ids)

    def weigh(self, scores):
        return scores.masked_fill(self.blocked, -1e9).softmax(-1)


@correct
class TorchLayers(Tiny):
    def build(self):
        del self.norm, self.qkv, self.output
        self.stack = nn.TransformerEncoder(nn.TransformerEncoderLayer(E, 2, 16, batch_first=True), 2)

    def mix(self, x):
        return self.stack(x, future(x.size(1), x.device))


@correct
class CausalConvolution(Positionless):
    def build(self):
        self.conv = nn.utils.parametrizations.weight_norm(nn.Conv1d(E, E, 3, padding=4, dilation=2))

    def mix(self, x):
        return self.conv(x.mT)[..., : x.size(1)].mT


@correct
class ConvolutionByFFT(Positionless):
    """Rounding carries every token to every position, and the model insists on float32."""

    def build(self):
        self.rate = nn.Parameter(torch.rand(E))

    def mix(self, x):
        T = x.size(1)
        kernel = (-self.rate * torch.arange(T, device=x.device)[:, None]).exp()
        spectrum = torch.fft.rfft(x.float(), 2 * T, dim=1) * torch.fft.rfft(kernel.float(), 2 * T, dim=0)
        return torch.fft.irfft(spectrum, 2 * T, dim=1)[:, :T].to(x)


@correct
class StateSpaceLoop(Positionless):
    def build(self):
        self.decay = nn.Parameter(torch.rand(E))

    def mix(self, x):
        states = [x.new_zeros(len(x), E).requires_grad_()]
        for step in x.unbind(1):
            states.append(self.decay * states[-1] + step)
        return torch.stack(states[1:], 1)


# Weights


@correct
class StartsAtZeroAndTied(Tiny):
    def build(self):
        nn.init.zeros_(self.output.weight)
        nn.init.normal_(self.embedding.weight, std=0.02)
        self.head.weight = self.embedding.weight


@correct
class FrozenMaskAndEmbedding(Tiny):
    def build(self):
        self.allowed = nn.Parameter(torch.ones(16, 16).tril(), requires_grad=False)
        self.embedding.requires_grad_(False)

    def weigh(self, scores):
        return scores.masked_fill(self.allowed[: scores.size(-1), : scores.size(-1)] == 0, -torch.inf).softmax(-1)


@correct
class StochasticDepth(Tiny):
    def feed(self, x):
        return 0 if self.training and torch.rand(()) < 0.7 else self.layer(x)


@correct
class Checkpointed(Tiny):
    def feed(self, x):
        return checkpoint(self.layer, x, use_reentrant=True)


@correct
class BansAToken(Tiny):
    def forward(self, ids):
        return self.logits(ids).index_fill(-1, ids.new_tensor([H]), -torch.inf)


# Losses and adapters


@correct
class ShiftsItsLabelsAndSmoothsThem(Tiny):
    def forward(self, input_ids, labels=None):
        logits = self.logits(input_ids)
        if labels is None:
            return logits
        return mean_loss(logits[:, :-1], labels[:, 1:], label_smoothing=0.1), logits


@correct
class WithAnAuxiliaryLoss(Tiny):
    def forward(self, ids, targets=None):
        logits = self.logits(ids)
        extra = 0.1 * logits.logsumexp(-1).square().mean()
        return logits, extra, None if targets is None else mean_loss(logits, targets, ignore_index=0) + extra


@correct
class PredictsTwoTokens(Tiny):
    def build(self):
        self.second_head = nn.Linear(V, V)

    def forward(self, ids, targets=None):
        logits = self.logits(ids)
        if targets is None:
            return logits
        return logits, mean_loss(logits, targets) + mean_loss(self.second_head(logits)[:, :-1], targets[:, 1:])


@correct
class ScoresItsOwnInputOnRequest(Tiny):
    def forward(self, ids, return_loss=False):
        return mean_loss(self.logits(ids[:, :-1]), ids[:, 1:]) if return_loss else self.logits(ids)


@correct
def batches_for_a_loss_that_shifts():
    return Adapter(ShiftsItsLabelsAndSmoothsThem(), batches=[{"input_ids": text(), "labels": text()}])


@correct
def batches_padded_after_the_shift():
    return Adapter(Tiny(), batches=[(F.pad(text()[:, :-1], (0, 3)), F.pad(text()[:, 1:], (0, 3)))])


@correct
def with_a_cache():
    model = Cached()
    return Adapter(model, cached=model.step)


@correct
def translator():
    model = Translator()
    return Adapter(model, seq2seq=model)


correct(Translator)
correct(Adder)


@correct
class SequenceFirstTranslator(Translator):
    def forward(self, src, trg):
        return super().forward(src.T, trg.T).transpose(0, 1)


@correct
class ExpertsThatCastToBfloat16(Experts):
    def feed(self, x):
        return super().feed(x).bfloat16().to(x)


@correct
class LossMethodThatTakesSomethingElse(Tiny):
    def loss(self, batch):
        return mean_loss(self(batch["ids"]), batch["labels"])


@correct
class ExitsOnLongInput(Tiny):
    def forward(self, ids):
        return sys.exit() if ids.size(1) > 9 else self.logits(ids)


@correct
def encoder_that_is_blind_to_order():
    model = Translator()
    return Adapter(model, seq2seq=lambda source, ids: model(source.sort().values, ids), source=[3, 1, 4, 2])


@correct
class CheckpointedWithDropout(Tiny):
    def feed(self, x):
        return checkpoint(lambda x: F.dropout(self.layer(x), 0.1, self.training).tanh(), x, use_reentrant=False)


@correct
class SkipsItsTargetsLastToken(Translator):
    def forward(self, source, target):
        return super().forward(source, target[:, :-1])
