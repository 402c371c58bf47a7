"""Ways of generating, right and wrong."""

import torch

from minillm import Adapter

from . import Cached, Tiny, breaks, correct


@correct
class Writer(Tiny):
    def last(self, ids):
        return self(ids[:, -self.context :])[:, -1]

    def cool(self, logits, temperature):
        return logits / temperature

    def best(self, logits, k):
        return logits.masked_fill(logits < logits.topk(k).values[:, -1:], -torch.inf)

    def nucleus(self, chances, p):
        ranked, order = chances.sort(descending=True)
        return chances.scatter(1, order, ranked * (ranked.cumsum(1) - ranked < p))

    def has_ended(self, ended):
        return ended.all()

    def filled(self, tokens, ended):
        return tokens.masked_fill(ended, 0)

    def greedy(self, logits):
        return logits.argmax(1, keepdim=True)

    def drawn(self, logits, top_k, top_p):
        return self.nucleus((self.best(logits, top_k) if top_k else logits).softmax(1), top_p).multinomial(1)

    def generate(self, ids, max_new_tokens, temperature=0.8, top_k=None, top_p=0.95, eos_id=-1):
        ended = torch.zeros_like(ids[:, :1], dtype=torch.bool)
        for _ in range(max_new_tokens):
            logits = self.last(ids)
            tokens = (
                self.drawn(self.cool(logits, temperature), top_k, top_p) if temperature > 0 else self.greedy(logits)
            )
            ids = torch.cat([ids, self.filled(tokens, ended)], dim=1)
            if self.has_ended(ended := ended | (tokens == eos_id)):
                break
        return ids


@correct
class GreedyUpToATotalLength(Tiny):
    def generate(self, prompt, max_len=16):
        assert max_len <= self.context
        while prompt.size(1) < max_len:
            prompt = torch.cat([prompt, self(prompt)[:, -1:].argmax(-1)], dim=1)
        return prompt


@correct
class OneRowAsAListOfNewTokens(Tiny):
    def generate(self, ids, steps, temperature=1.0):
        text = ids[0].tolist()
        for _ in range(steps):
            logits = self.forward(ids.new_tensor([text[-self.context :]]))[0, -1]
            text.append(torch.distributions.Categorical(logits=logits / temperature).sample().item())
        return text[-steps:]


@correct
class FromTheBestThreeAlways(Writer):
    def last(self, ids):
        return self.best(super().last(ids), 3)


@breaks("generation")
class FromTheFirstPosition(Writer):
    def last(self, ids):
        return self(ids[:, -self.context :])[:, 0]


@breaks("generation")
class NeverCrops(Writer):
    def last(self, ids):
        return self(ids)[:, -1]


@breaks("generation")
class KeepsTheOldestTokens(Writer):
    def last(self, ids):
        return self(ids[:, : self.context])[:, -1]


@breaks("generation")
class OneRowEndsThemAll(Writer):
    def has_ended(self, ended):
        return ended.any()


@breaks("generation", "warn")
class RowsGoOnAfterTheirEnd(Writer):
    def filled(self, tokens, ended):
        return tokens


@breaks("generation")
class GreedyTakesTheWorst(Writer):
    def greedy(self, logits):
        return logits.argmin(1, keepdim=True)


@correct
class ThroughACache(Cached):
    def kept(self, old, new):
        return new

    def generate(self, ids, max_new_tokens):
        assert ids.size(1) + max_new_tokens <= self.context
        logits, cache = self.step(ids, None)
        for _ in range(max_new_tokens):
            ids = torch.cat([ids, logits[:, -1:].argmax(-1)], dim=1)
            logits, new = self.step(ids[:, -1:], cache)
            cache = self.kept(cache, new)
        return ids


@breaks("generation", "warn")
class CacheStaysAtThePrompt(ThroughACache):
    def place(self, start, ids):
        return super().place(start, ids) / 300  # so that the best token stays the same

    def attend_after(self, start, q, k, v):
        return super().attend_after(start, q, k, v) / 3

    def kept(self, old, new):
        return old


@breaks("generation")
def a_free_function_that_writes_one_too_few():
    def generate(model, ids, max_new_tokens):
        return Writer.generate(model, ids, max_new_tokens - 1)

    return Adapter(Writer(), generate=generate)


@breaks("sampling")
class TemperatureMultiplies(Writer):
    def cool(self, logits, temperature):
        return logits * temperature


@breaks("sampling")
class TopKFilledWithZero(Writer):
    def best(self, logits, k):
        return logits * (logits >= logits.topk(k).values[:, -1:])


@breaks("sampling")
class TopKKeepsOneMore(Writer):
    def best(self, logits, k):
        return super().best(logits, min(k + 1, logits.size(1)))


@breaks("sampling")
class TopPDropsTheCrossingToken(Writer):
    def nucleus(self, chances, p):
        ranked, order = chances.sort(descending=True)
        return chances.scatter(1, order, ranked * ((ranked.cumsum(1) <= p + 1e-6) | (ranked == ranked[:, :1])))


@correct
class Penalised(Tiny):
    def lowered(self, logits, penalty):
        return torch.where(logits > 0, logits / penalty, logits * penalty)

    def generate(self, ids, max_new_tokens, repetition_penalty=1.2):
        for _ in range(max_new_tokens):
            logits = self(ids[:, -self.context :])[:, -1]
            logits = logits.scatter(1, ids, self.lowered(logits.gather(1, ids), repetition_penalty))
            ids = torch.cat([ids, logits.softmax(1).multinomial(1)], dim=1)
        return ids


@breaks("sampling")
class PenaltyDividesNegativeLogits(Penalised):
    def lowered(self, logits, penalty):
        return logits / penalty


@breaks("generation", "warn")
class KeepsOnlyItsWindow(Tiny):
    def create(self, ids, max_new_tokens):  # here
        for _ in range(max_new_tokens):
            ids = ids[:, -self.context :]
            ids = torch.cat([ids, self(ids)[:, -1].softmax(-1).multinomial(1)], dim=1)
        return ids
