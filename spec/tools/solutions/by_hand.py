"""By-hand style: raw parameters, with softmax, LayerNorm, dropout and the GRU's steps all written out."""

import math

import torch
from torch import nn


def random_parameter(*shape):
    return nn.Parameter(torch.randn(*shape) / math.sqrt(max(shape)))


def causal_mask(T):
    mask = torch.zeros(T, T)
    for row in range(T):
        mask[row, row + 1 :] = -math.inf
    return mask


def next_token_labels(ids):
    shifted = torch.full_like(ids, -100)
    shifted[:, :-1] = ids[:, 1:]
    return shifted


def split_heads(x, heads):
    size = x.shape[-1] // heads
    return torch.stack([x[..., h * size : (h + 1) * size] for h in range(heads)], dim=1)


def merge_heads(x):
    return torch.cat([x[:, h] for h in range(x.shape[1])], dim=-1)


def attention(q, k, v):
    scores = torch.einsum("bhid,bhjd->bhij", q, k) * q.shape[-1] ** -0.5
    scores = scores + causal_mask(q.shape[2]).to(scores)
    powers = (scores - scores.amax(dim=-1, keepdim=True)).exp()
    shares = powers / powers.sum(dim=-1, keepdim=True)
    return torch.einsum("bhij,bhjd->bhid", shares, v)


class SelfAttention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        size = width // heads
        self.asks = nn.ParameterList([random_parameter(width, size) for _ in range(heads)])
        self.offers = nn.ParameterList([random_parameter(width, size) for _ in range(heads)])
        self.gives = nn.ParameterList([random_parameter(size, width) for _ in range(heads)])
        self.mix = random_parameter(width, width)

    def forward(self, x):
        q = torch.stack([x @ w for w in self.asks], dim=1)
        k = torch.stack([x @ w for w in self.offers], dim=1)
        v = torch.stack([x @ w.T for w in self.gives], dim=1)
        return merge_heads(attention(q, k, v)) @ self.mix


class FeedForward(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up = random_parameter(width, 4 * width)
        self.down = random_parameter(width, 4 * width)  # (out, in), unlike `up`
        self.up_bias = nn.Parameter(torch.zeros(4 * width))
        self.down_bias = nn.Parameter(torch.zeros(width))

    def forward(self, x):
        middle = (x @ self.up + self.up_bias).clamp(min=0)
        return middle @ self.down.T + self.down_bias


class Block(nn.Module):
    def __init__(self, width, heads, dropout):
        super().__init__()
        self.rate = dropout
        self.gain_a = nn.Parameter(torch.ones(width))
        self.gain_b = nn.Parameter(torch.ones(width))
        self.shift_a = nn.Parameter(torch.zeros(width))
        self.shift_b = nn.Parameter(torch.zeros(width))
        self.look = SelfAttention(width, heads)
        self.think = FeedForward(width)

    def thin(self, x):
        if not self.training or self.rate == 0:
            return x
        if self.rate == 1:
            return x * 0
        keep = torch.rand_like(x) >= self.rate
        return x * keep / (1 - self.rate)

    def normalise(self, x, gain, shift):
        centred = x - x.mean(dim=-1, keepdim=True)
        variance = centred.square().mean(dim=-1, keepdim=True)
        return centred / torch.sqrt(variance + 1e-5) * gain + shift

    def forward(self, x):
        x = x + self.thin(self.look(x))
        x = self.normalise(x, self.gain_a, self.shift_a)
        x = x + self.thin(self.think(x))
        return self.normalise(x, self.gain_b, self.shift_b)


class DecoderLM(nn.Module):
    def __init__(self, vocab_size, width, heads, layers, context, dropout):
        super().__init__()
        self.table = random_parameter(vocab_size, width)
        self.where = random_parameter(context, width)
        self.offset = nn.Parameter(torch.zeros(vocab_size))
        self.stack = nn.ModuleList(Block(width, heads, dropout) for _ in range(layers))

    def forward(self, ids):
        x = self.table[ids] + self.where[: ids.shape[1]]
        for layer in self.stack:
            x = layer(x)
        return x @ self.table.T + self.offset


def next_token_probabilities(logits, temperature, top_k, top_p):
    result = torch.zeros_like(logits)
    for b, row in enumerate(logits.tolist()):
        ranking = sorted(range(len(row)), key=row.__getitem__, reverse=True)[:top_k]
        weights = [math.exp((row[i] - max(row)) / temperature) for i in ranking]
        needed = math.inf if top_p is None else top_p * sum(weights)
        held = 0.0
        for i, weight in zip(ranking, weights, strict=True):
            result[b, i] = weight
            held += weight
            if held >= needed:
                break
        result[b] /= held
    return result


def generate(model, ids, max_new_tokens, context):
    modes = {module: module.training for module in model.modules()}
    model.eval()
    batch, given = ids.shape
    text = ids.new_zeros(batch, given + max_new_tokens)
    text[:, :given] = ids
    for end in range(given, given + max_new_tokens):
        window = text[:, max(0, end - context) : end].clone()
        text[:, end] = model(window).detach()[:, -1].argmax(dim=-1)
    for module, mode in modes.items():
        module.training = mode
    return text


def train_step(model, optimizer, ids, labels):
    counted = labels != -100
    scores = model(ids)[counted]
    scores = scores - scores.amax(dim=-1, keepdim=True)
    log_probs = scores - scores.exp().sum(dim=-1, keepdim=True).log()
    loss = -log_probs[torch.arange(len(scores)), labels[counted]].sum() / counted.sum()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def encode_question(text, length):
    ids = [12] * length
    for place, char in enumerate(text):
        ids[length - 1 - place] = int(char) if char.isdigit() else {"+": 10, "=": 11}[char]
    return ids


def teacher_inputs(targets, bos_id):
    inputs = torch.full_like(targets, bos_id)
    for step in range(1, targets.shape[1]):
        inputs[:, step] = targets[:, step - 1]
    return inputs


class Seq2Seq(nn.Module):
    def __init__(self, vocab_size, width, hidden):
        super().__init__()
        self.hidden = hidden
        self.question_table = random_parameter(vocab_size, width)
        self.answer_table = random_parameter(vocab_size, width)
        self.reader = self.gru_weights(width, hidden)
        self.writer = self.gru_weights(hidden + width, hidden)
        self.final = random_parameter(2 * hidden, vocab_size)
        self.final_bias = nn.Parameter(torch.zeros(vocab_size))

    @staticmethod
    def gru_weights(inputs, hidden):
        shapes = [(inputs, 3 * hidden), (3 * hidden,), (hidden, 3 * hidden), (3 * hidden,)]
        return nn.ParameterList([random_parameter(*shape) for shape in shapes])

    @staticmethod
    def gru_step(weights, x, h):
        w_x, b_x, w_h, b_h = weights
        x_reset, x_keep, x_new = (x @ w_x + b_x).chunk(3, dim=-1)
        h_reset, h_keep, h_new = (h @ w_h + b_h).chunk(3, dim=-1)
        reset = torch.sigmoid(x_reset + h_reset)
        keep = torch.sigmoid(x_keep + h_keep)
        new = torch.tanh(x_new + reset * h_new)
        return keep * h + (1 - keep) * new

    def forward(self, source, previous):
        summary = self.final.new_zeros(len(source), self.hidden)
        for s in range(source.shape[1]):
            summary = self.gru_step(self.reader, self.question_table[source[:, s]], summary)
        state = summary
        steps = []
        for g in range(previous.shape[1]):
            seen = torch.cat([summary, self.answer_table[previous[:, g]]], dim=-1)
            state = self.gru_step(self.writer, seen, state)
            steps.append(torch.cat([summary, state], dim=-1) @ self.final + self.final_bias)
        return torch.stack(steps, dim=1)


def accuracy(predicted, labels, pad_id):
    tokens = right_tokens = right_rows = 0
    for guesses, truths in zip(predicted.tolist(), labels.tolist(), strict=True):
        marks = [guess == truth for guess, truth in zip(guesses, truths, strict=True) if truth != pad_id]
        tokens += len(marks)
        right_tokens += sum(marks)
        right_rows += all(marks)
    return right_tokens / tokens, right_rows / len(labels)
