"""Small language models on which the checker is tested. Most change one thing in `Tiny`."""

import torch
import torch.nn.functional as F
from torch import nn

V, E, H = 23, 12, 3  # vocabulary, width, heads
D = E // H

CORRECT = []
BROKEN = []  # (model, law, verdict)


def correct(build):
    CORRECT.append(build)
    return build


def breaks(law, verdict="fail"):
    """The checker must give this verdict on this law, fail no other, and name the line marked `# here`, if any."""

    def register(build):
        BROKEN.append((build, law, verdict))
        return build

    return register


def future(T, device=None):
    return torch.ones(T, T, dtype=torch.bool, device=device).triu(1)


@correct
class Tiny(nn.Module):
    """One block of a transformer, with each step a method of its own."""

    context = 16

    def __init__(self):
        super().__init__()
        self.embedding, self.positions = nn.Embedding(V, E), nn.Embedding(self.context, E)
        self.norm, self.qkv, self.output = nn.LayerNorm(E), nn.Linear(E, 3 * E), nn.Linear(E, E)
        self.layer, self.head = nn.Linear(E, E), nn.Linear(E, V)
        self.build()

    def build(self):
        pass

    def embed(self, ids):
        return self.embedding(ids) + self.positions(torch.arange(ids.size(1), device=ids.device))

    def split(self, x):
        return x.unflatten(-1, (H, D)).transpose(1, 2)

    def merge(self, x):
        return x.transpose(1, 2).flatten(2)

    def weigh(self, scores):
        return scores.masked_fill(future(scores.size(-1), scores.device), -torch.inf).softmax(-1)

    def attend(self, q, k, v):
        return self.weigh(q @ k.mT / D**0.5) @ v

    def mix(self, x):
        return self.output(self.merge(self.attend(*map(self.split, self.qkv(self.norm(x)).chunk(3, -1)))))

    def feed(self, x):
        return self.layer(x).tanh()

    def logits(self, ids):
        x = self.embed(ids)
        x = x + self.mix(x)
        return self.head(x + self.feed(x))

    def forward(self, ids):
        return self.logits(ids)


class Positionless(nn.Module):
    """An embedding, `mix` and an output layer: the frame of a recurrent or convolutional model."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(V, E), nn.Linear(E, V)
        self.build()

    def forward(self, ids):
        return self.head(self.mix(self.embedding(ids)))


def mean_loss(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


class Cached(Tiny):
    def step(self, ids, cache):
        start = cache[0].size(2) if cache else 0
        x = self.embedding(ids) + self.place(start, ids)
        q, k, v = map(self.split, self.qkv(self.norm(x)).chunk(3, -1))
        if cache:
            k, v = torch.cat([cache[0], k], 2), torch.cat([cache[1], v], 2)
        x = x + self.output(self.merge(self.attend_after(start, q, k, v)))
        return self.head(x + self.feed(x)), (k, v)

    def place(self, start, ids):
        return self.positions(start + torch.arange(ids.size(1), device=ids.device))

    def attend_after(self, start, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, ~future(k.size(2), q.device)[start:])

    def forward(self, ids):
        return self.step(ids, None)[0]


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(V, E), nn.Linear(E, V)
        self.encoder, self.decoder = nn.GRU(E, E, batch_first=True), nn.GRU(E, E, batch_first=True)

    def decode(self, x, state):
        return self.decoder(x, state)[0]

    def forward(self, source, target):
        return self.head(self.decode(self.embedding(target), self.encoder(self.embedding(source))[1]))


class Adder(Translator):
    """As in the peek tutorial: always four steps from its own start token, fed the labels or else its own guesses."""

    def fed_at(self, step, labels):
        return labels[:, step - 1] if step else torch.full_like(labels[:, 0], V - 1)

    def forward(self, input_ids, target_ids=None):
        state, steps = self.encoder(self.embedding(input_ids))[1], []
        token = torch.full_like(input_ids[:, 0], V - 1)
        for step in range(4):
            output, state = self.decoder(
                self.embedding(token if target_ids is None else self.fed_at(step, target_ids))[:, None], state
            )
            steps.append(self.head(output))
            token = steps[-1][:, 0].argmax(-1)
        return torch.cat(steps, dim=1).log_softmax(-1)


def text():
    return torch.randint(V, (6, 10), generator=torch.Generator().manual_seed(0))
