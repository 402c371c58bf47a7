"""Plain style: as an ordinary learner writes it, each piece using the earlier ones."""

import math

import torch
import torch.nn.functional as F
from torch import nn


def causal_mask(T):
    return torch.triu(torch.full((T, T), float("-inf")), diagonal=1)


def next_token_labels(ids):
    labels = torch.roll(ids, -1, dims=1)
    labels[:, -1] = -100
    return labels


def split_heads(x, heads):
    B, T, E = x.shape
    return x.reshape(B, T, heads, E // heads).transpose(1, 2)


def merge_heads(x):
    B, H, T, D = x.shape
    return x.transpose(1, 2).reshape(B, T, H * D)


def attention(q, k, v):
    scores = q @ k.transpose(-2, -1) / math.sqrt(q.size(-1))
    scores = scores + causal_mask(q.size(2)).to(scores)
    weights = F.softmax(scores, dim=-1)
    return weights @ v


class SelfAttention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.query = nn.Linear(width, width, bias=False)
        self.key = nn.Linear(width, width, bias=False)
        self.value = nn.Linear(width, width, bias=False)
        self.out = nn.Linear(width, width, bias=False)

    def forward(self, x):
        q = split_heads(self.query(x), self.heads)
        k = split_heads(self.key(x), self.heads)
        v = split_heads(self.value(x), self.heads)
        return self.out(merge_heads(attention(q, k, v)))


class FeedForward(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.fc1 = nn.Linear(width, 4 * width)
        self.fc2 = nn.Linear(4 * width, width)

    def forward(self, x):
        return self.fc2(F.relu(self.fc1(x)))


class Block(nn.Module):
    def __init__(self, width, heads, dropout):
        super().__init__()
        self.attn = SelfAttention(width, heads)
        self.norm1 = nn.LayerNorm(width)
        self.ff = FeedForward(width)
        self.norm2 = nn.LayerNorm(width)
        self.drop = nn.Dropout(dropout)

    def forward(self, x):
        h = self.norm1(x + self.drop(self.attn(x)))
        return self.norm2(h + self.drop(self.ff(h)))


class DecoderLM(nn.Module):
    def __init__(self, vocab_size, width, heads, layers, context, dropout):
        super().__init__()
        self.tokens = nn.Embedding(vocab_size, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.ModuleList([Block(width, heads, dropout) for _ in range(layers)])
        self.head = nn.Linear(width, vocab_size)
        self.head.weight = self.tokens.weight

    def forward(self, ids):
        places = torch.arange(ids.size(1), device=ids.device)
        x = self.tokens(ids) + self.positions(places)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def next_token_probabilities(logits, temperature, top_k, top_p):
    probs = F.softmax(logits / temperature, dim=-1)
    ranked, order = probs.sort(dim=-1, descending=True)
    if top_k is not None:
        ranked[:, top_k:] = 0
        ranked = ranked / ranked.sum(dim=-1, keepdim=True)
    if top_p is not None:
        before = ranked.cumsum(dim=-1) - ranked
        ranked = ranked.masked_fill(before >= top_p, 0)
        ranked = ranked / ranked.sum(dim=-1, keepdim=True)
    return torch.zeros_like(probs).scatter(-1, order, ranked)


def generate(model, ids, max_new_tokens, context):
    was_training = model.training
    model.eval()
    with torch.no_grad():
        for _ in range(max_new_tokens):
            logits = model(ids[:, -context:])
            next_id = logits[:, -1].argmax(dim=-1, keepdim=True)
            ids = torch.cat([ids, next_id], dim=1)
    model.train(was_training)
    return ids


def train_step(model, optimizer, ids, labels):
    model.train()
    logits = model(ids)
    loss = F.cross_entropy(logits.reshape(-1, logits.size(-1)), labels.reshape(-1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def encode_question(text, length):
    ids = ["0123456789+=".index(char) for char in text]
    ids = ids + [12] * (length - len(ids))
    return ids[::-1]


def teacher_inputs(targets, bos_id):
    start = torch.full_like(targets[:, :1], bos_id)
    return torch.cat([start, targets[:, :-1]], dim=1)


class Seq2Seq(nn.Module):
    def __init__(self, vocab_size, width, hidden):
        super().__init__()
        self.source_tokens = nn.Embedding(vocab_size, width)
        self.encoder = nn.GRU(width, hidden, batch_first=True)
        self.target_tokens = nn.Embedding(vocab_size, width)
        self.decoder = nn.GRU(width + hidden, hidden, batch_first=True)
        self.output = nn.Linear(2 * hidden, vocab_size)

    def forward(self, source, previous):
        encoded, state = self.encoder(self.source_tokens(source))
        peek = encoded[:, -1:].expand(-1, previous.size(1), -1)
        inputs = torch.cat([self.target_tokens(previous), peek], dim=-1)
        decoded, _ = self.decoder(inputs, state)
        return self.output(torch.cat([decoded, peek], dim=-1))


def accuracy(predicted, labels, pad_id):
    real = labels != pad_id
    same = predicted == labels
    token = (same & real).sum() / real.sum()
    sequence = (same | ~real).all(dim=1).float().mean()
    return token.item(), sequence.item()
