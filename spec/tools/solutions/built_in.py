"""Built-in style: torch's fused and ready-made parts, made in an odd order, and no piece uses another."""

import torch
import torch.nn.functional as F
from torch import nn


def causal_mask(T):
    return nn.Transformer.generate_square_subsequent_mask(T)


def next_token_labels(ids):
    return F.pad(ids[:, 1:], (0, 1), value=-100)


def split_heads(x, heads):
    return x.unflatten(-1, (heads, -1)).permute(0, 2, 1, 3)


def merge_heads(x):
    return x.movedim(1, 2).flatten(2)


def attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


class SelfAttention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.proj = nn.Linear(width, width, bias=False)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.n = heads

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.n, -1)).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.proj(y.transpose(1, 2).flatten(2))


class FeedForward(nn.Sequential):
    def __init__(self, width):
        narrow = nn.Linear(4 * width, width)
        widen = nn.Linear(width, 4 * width)
        super().__init__(widen, nn.ReLU(inplace=True), narrow)


class Block(nn.Module):
    def __init__(self, width, heads, dropout):
        super().__init__()
        self.last_norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width),
            nn.ReLU(),
            nn.Linear(4 * width, width),
            nn.Dropout(dropout),
        )
        self.first_norm = nn.LayerNorm(width)
        self.mha = nn.MultiheadAttention(width, heads, bias=False, batch_first=True)
        self.p = dropout

    def forward(self, x):
        future = torch.ones(x.size(1), x.size(1), dtype=torch.bool, device=x.device).triu(1)
        attended, _ = self.mha(x, x, x, attn_mask=future, need_weights=False)
        y = self.first_norm(x + F.dropout(attended, self.p, self.training))
        return self.last_norm(y + self.mlp(y))


class DecoderLM(nn.Module):
    class Layer(nn.Module):
        def __init__(self, width, heads, dropout):
            super().__init__()
            self.norms = nn.ModuleList([nn.LayerNorm(width) for _ in range(2)])
            self.ffn = nn.Sequential(nn.Linear(width, 4 * width), nn.ReLU(), nn.Linear(4 * width, width))
            self.noise = nn.Dropout(dropout)
            self.mixer = nn.MultiheadAttention(width, heads, bias=False, batch_first=True)

        def forward(self, x):
            mask = nn.Transformer.generate_square_subsequent_mask(x.size(1), device=x.device, dtype=x.dtype)
            x = self.norms[1](x + self.noise(self.mixer(x, x, x, attn_mask=mask)[0]))
            return self.norms[0](x + self.noise(self.ffn(x)))

    def __init__(self, vocab_size, width, heads, layers, context, dropout):
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(vocab_size))
        self.body = nn.Sequential(*[self.Layer(width, heads, dropout) for _ in range(layers)])
        self.wpe = nn.Embedding(context, width)
        self.wte = nn.Embedding(vocab_size, width)
        nn.init.normal_(self.wpe.weight, std=0.02)
        nn.init.normal_(self.wte.weight, std=0.02)

    def forward(self, ids):
        x = self.wte(ids) + self.wpe.weight[: ids.size(1)]
        return F.linear(self.body(x), self.wte.weight, self.bias)


def next_token_probabilities(logits, temperature, top_k, top_p):
    count = logits.size(-1) if top_k is None else min(top_k, logits.size(-1))
    best, where = torch.topk(logits / temperature, count)
    if top_p is not None and top_p < 1:
        enough = best.softmax(-1).cumsum(-1) >= top_p
        best = best.masked_fill(F.pad(enough[:, :-1], (1, 0), value=False), -torch.inf)
    return torch.full_like(logits, -torch.inf).scatter(-1, where, best).softmax(-1)


@torch.no_grad()
def generate(model, ids, max_new_tokens, context):
    mode = model.training
    model.train(False)
    try:
        goal = ids.size(1) + max_new_tokens
        while ids.size(1) < goal:
            ids = torch.hstack([ids, model(ids[:, -context:])[:, -1].topk(1).indices])
        return ids
    finally:
        model.train(mode)


def train_step(model, optimizer, ids, labels):
    def closure():
        optimizer.zero_grad(set_to_none=True)
        loss = nn.CrossEntropyLoss(ignore_index=-100)(model(ids).transpose(1, 2), labels)
        loss.backward()
        return loss.detach()

    return float(optimizer.step(closure))


def encode_question(text, length):
    return list(map("0123456789+=_".index, reversed(text.ljust(length, "_"))))


def teacher_inputs(targets, bos_id):
    return F.pad(targets, (1, 0), value=bos_id)[:, :-1]


class Seq2Seq(nn.Module):
    def __init__(self, vocab_size, width, hidden):
        super().__init__()
        self.readout = nn.Linear(2 * hidden, vocab_size)
        self.cell = nn.GRUCell(width + hidden, hidden)
        self.embed_answer = nn.Embedding(vocab_size, width)
        self.encode = nn.Sequential(nn.Embedding(vocab_size, width), nn.GRU(width, hidden))

    def forward(self, source, previous):
        gist = self.encode(source.T)[1][0]
        h = gist
        rows = []
        for vector in self.embed_answer(previous).unbind(1):
            h = self.cell(torch.hstack([vector, gist]), h)
            rows.append(torch.hstack([gist, h]))
        return self.readout(torch.stack(rows, 1))


def accuracy(predicted, labels, pad_id):
    scored = labels.ne(pad_id)
    missed = predicted.ne(labels).logical_and(scored)
    return 1 - float(missed[scored].double().mean()), 1 - float(missed.any(1).double().mean())
