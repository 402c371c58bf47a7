"""What well-known mistakes give, so that a reader's can be called by its name."""

import math
from functools import partial

import torch
import torch.nn.functional as F

from ..test_04_attention import self_attention_by_formula
from ..test_05_language_model import block_by_formula, feed_forward_by_formula, logits_by_formula, norm_by_formula
from ..test_07_seq2seq import peek_by_formula, planted_step
from .pieces import OURS


def _mask(T, fill=-math.inf, diagonal=1):
    return torch.full((T, T), fill).triu(diagonal)


def _attention(q, k, v, scale=math.sqrt, weights=lambda scores, mask: (scores + mask).softmax(-1)):
    return weights(q @ k.mT / scale(q.size(-1)), _mask(q.size(2))) @ v


ATTENTIONS = {
    "attention without its scale": partial(_attention, scale=lambda D: 1),
    "dividing the scores by D instead of its root": partial(_attention, scale=lambda D: D),
    "multiplying the scores by the root of D": partial(_attention, scale=lambda D: D**-0.5),
    "scaling by the whole width, not a head's,": lambda q, k, v: _attention(q / q.size(1) ** 0.5, k, v),
    "attention without a mask": partial(_attention, weights=lambda s, mask: s.softmax(-1)),
    "a mask that hides the past": partial(_attention, weights=lambda s, mask: (s + mask.T).softmax(-1)),
    "a softmax over the queries": partial(_attention, weights=lambda s, mask: (s + mask).softmax(-2)),
    "masking after the softmax": partial(_attention, weights=lambda s, mask: s.softmax(-1).tril()),
    "masking scores with 0": partial(_attention, weights=lambda s, mask: s.tril().softmax(-1)),
    "attention without a softmax": partial(_attention, weights=lambda s, mask: s.tril()),
}


def _reshaped_heads(w, x, H=None):
    q = (x @ w(w.E, w.E)).reshape(len(x), H or w.H, x.size(1), -1)
    return _attention(q, q, q).reshape(x.shape) @ w(w.E, w.E)


def _block(wiring, **other):
    """`wiring(x, a, f, n)` gets the attention, the feed-forward network and the norm."""
    layers = {"a": self_attention_by_formula, "f": feed_forward_by_formula, "n": norm_by_formula} | other
    return lambda w, x: wiring(x, *(partial(layer, w) for layer in layers.values()))


def _post_norm(x, a, f, n):
    return n((h := n(x + a(x))) + f(h))


def _unbiased_norm(w, x):
    return (w(w.E) + w.gain_offset) * (x - x.mean(-1, keepdim=True)) / (x.var(-1, keepdim=True) + 1e-5).sqrt() + w(w.E)


def _lm(w, ids, embed=lambda tokens, positions: tokens + positions, stack=lambda layers: layers):
    x = embed(w(w.V, w.E)[ids], w(w.P, w.E)[: ids.size(1)])
    for _ in range(stack(w.L)):
        x = block_by_formula(w, x)
    return x @ w(w.V, w.E).T + w(w.V)


def _top_p(logits, temperature, k, p, keep):
    ranked, order = OURS["next_token_probabilities"](logits, temperature, k, None).sort(descending=True)
    ranked = ranked * keep(ranked.cumsum(-1), ranked, p or 2)
    return ranked.scatter(-1, order, ranked / ranked.sum(-1, keepdim=True))


def _sampling(change):
    return lambda logits, *settings: OURS["next_token_probabilities"](logits, *change(*settings))


def _generate(model, ids, steps, context, window=lambda ids, context: ids[:, -context:], position=-1):
    for _ in range(steps):
        ids = torch.cat([ids, model.eval()(window(ids, context))[:, position].argmax(-1, keepdim=True)], 1)
    return ids


def _loss(loss):
    return lambda model, _, ids, labels: loss(model(ids).mT, labels)


def _peek(w, source, previous, summary=lambda states: states[:, -1], start=1, carry=True, peek=lambda s, state: s):
    states, logits = [torch.zeros(len(source), w.H, dtype=torch.float64)], []
    for x in w(w.V, w.E)[source].unbind(1):
        states.append(planted_step(w, x, states[-1], side=0))
    s, state = summary(torch.stack(states[1:], 1)), start * states[-1]
    for x in w(w.V, w.E)[previous].unbind(1):
        output = planted_step(w, torch.cat([x, peek(s, state)], -1), state, side=1)
        logits.append(torch.cat([output, peek(s, state)], -1) @ w(w.V, 2 * w.H).T + w(w.V))
        state = output if carry else state
    return torch.stack(logits, 1)


def _question(text):
    return ["0123456789+=".index(character) for character in text]


def _accuracy(predicted, labels, pad, real=lambda predicted, labels, pad: labels != pad, mean=torch.sum):
    counted, right = real(predicted, labels, pad), predicted == labels
    token = mean((right & counted).sum(1) / counted.sum(1 if mean is torch.mean else None))
    return token, (right | ~counted).all(1).float().mean()


# For each piece, a mistake's name and what it returns. A class's also takes the planted weights.
# fmt: off
RESULTS = {
    "causal_mask": {
        "a mask that hides the diagonal too": partial(_mask, diagonal=0),
        "a mask that shows one token too many": partial(_mask, diagonal=2),
        "a mask that hides the past": lambda T: _mask(T).T,
        "a mask of ones and zeros, or of booleans,": partial(_mask, fill=1.0),
        "a mask of ones for what may be seen": lambda T: 1 - _mask(T, 1.0),
        "multiplying zeros by minus infinity": lambda T: _mask(T, 1.0) * -math.inf,
    },
    "next_token_labels": {
        "leaving the labels unshifted": lambda ids: F.pad(ids[:, :-1], (0, 1), value=-100),
        "shifting the labels the wrong way": lambda ids: F.pad(ids.roll(1, 1)[:, :-1], (0, 1), value=-100),
        "rolling the first token round to the end": lambda ids: ids.roll(-1, 1),
        "the tutorial's last label of 0": lambda ids: F.pad(ids[:, 1:], (0, 1)),
    },
    "split_heads": {
        "a reshape without a transpose": lambda x, H: x.reshape(len(x), H, x.size(1), -1),
        "leaving the heads behind the positions": lambda x, H: x.unflatten(-1, (H, -1)),
        "dealing the features to the heads in turn": lambda x, H: x.unflatten(-1, (-1, H)).permute(0, 3, 1, 2),
    },
    "merge_heads": {
        "a reshape without a transpose": lambda x: x.reshape(len(x), x.size(2), -1),
        "interleaving the heads' features": lambda x: x.permute(0, 2, 3, 1).flatten(2),
    },
    "attention": ATTENTIONS,
    "SelfAttention": {
        **{name: partial(self_attention_by_formula, attention=wrong) for name, wrong in ATTENTIONS.items()},
        "one wide head instead of several": partial(_reshaped_heads, H=1),
        "splitting and merging heads by a bare reshape": _reshaped_heads,
        "attention with a residual sum of its own": lambda w, x: x + self_attention_by_formula(w, x),
    },
    "FeedForward": {
        "a network without an activation": partial(feed_forward_by_formula, activation=lambda x: x),
        "GELU in place of ReLU": partial(feed_forward_by_formula, activation=F.gelu),
        "a second ReLU at the end": lambda w, x: feed_forward_by_formula(w, x).relu(),
        "ReLU after the last layer only": lambda w, x: feed_forward_by_formula(w, x, lambda x: x).relu(),
        "a network with a residual sum of its own": lambda w, x: x + feed_forward_by_formula(w, x),
    },
    "Block": {
        "a block without its first residual": _block(lambda x, a, f, n: n((h := n(a(x))) + f(h))),
        "a block without its second residual": _block(lambda x, a, f, n: n(f(n(x + a(x))))),
        "a block without residuals": _block(lambda x, a, f, n: n(f(n(a(x))))),
        "a second residual that adds the block's input again": _block(lambda x, a, f, n: n(x + f(n(x + a(x))))),
        "a second residual from before the first norm": _block(lambda x, a, f, n: n((h := x + a(x)) + f(n(h)))),
        "a feed-forward network that reads the block's input": _block(lambda x, a, f, n: n(n(x + a(x)) + f(x))),
        "a pre-norm block": _block(lambda x, a, f, n: (h := x + a(n(x))) + f(n(h))),
        "normalising each sublayer's output before the sum": _block(lambda x, a, f, n: (h := x + n(a(x))) + n(f(h))),
        "a block that skips its first norm": _block(lambda x, a, f, n: n((h := x + a(x)) + f(h))),
        "a block that skips its second norm": _block(lambda x, a, f, n: (h := n(x + a(x))) + f(h)),
        "the feed-forward network before attention": _block(lambda x, a, f, n: _post_norm(x, f, a, n)),
        "a norm whose variance divides by E - 1": _block(_post_norm, n=_unbiased_norm),
    },
    "DecoderLM": {
        "a model without positions": partial(_lm, embed=lambda tokens, positions: tokens),
        "the same position for every token": partial(_lm, embed=lambda tokens, positions: tokens + positions[0]),
        "positions that count backwards": partial(_lm, embed=lambda tokens, positions: tokens + positions.flip(0)),
        "multiplying by the positions": partial(_lm, embed=torch.mul),
        "scaling the tokens by the root of E": partial(_lm, embed=lambda x, p: x * x.size(-1) ** 0.5 + p),
        "one block alone, or blocks that all read the embeddings,": partial(_lm, stack=lambda layers: 1),
        "skipping a block": partial(_lm, stack=lambda layers: layers - 1),
        "a model that drops its blocks' results": partial(_lm, stack=lambda layers: 0),
        "returning probabilities for logits": lambda w, ids: logits_by_formula(w, ids).softmax(-1),
        "leaving out the output layer's bias": lambda w, ids: logits_by_formula(w, ids) - w(w.V),
    },
    "next_token_probabilities": {
        "multiplying by the temperature": _sampling(lambda t, k, p: (1 / t, k, p)),
        "ignoring the temperature": _sampling(lambda t, k, p: (1, k, p)),
        "a top-k that keeps one too many": _sampling(lambda t, k, p: (t, k and k + 1, p)),
        "a top-k that keeps one too few": _sampling(lambda t, k, p: (t, k and k - 1, p)),
        "ignoring top-k": _sampling(lambda t, k, p: (t, None, p)),
        "ignoring top-p": _sampling(lambda t, k, p: (t, k, None)),
        "a top-p that drops the token that crosses p": partial(_top_p, keep=lambda total, own, p: total <= p),
        "top-p before top-k": lambda logits, t, k, p: OURS["next_token_probabilities"](
            OURS["next_token_probabilities"](logits, t, None, p).log(), 1, k, None),
    },
    "generate": {
        "predicting from the first position": partial(_generate, position=0),
        "showing the model only the last token": partial(_generate, window=lambda ids, context: ids[:, -1:]),
        "keeping the oldest tokens, not the latest,": partial(_generate, window=lambda ids, context: ids[:, :context]),
        "a window that is one token short": partial(_generate, window=lambda ids, context: ids[:, 1 - context :]),
        "returning only the new tokens": lambda model, ids, *rest: _generate(model, ids, *rest)[:, ids.size(1) :],
        "returning only the last window": lambda *given: _generate(*given)[:, -given[-1] :],
    },
    "train_step": {
        "a sum in place of the mean": _loss(partial(F.cross_entropy, reduction="sum")),
        "counting ignored labels in the mean": _loss(lambda x, y: F.cross_entropy(x, y, reduction="none").mean()),
        "a softmax before the cross-entropy": _loss(lambda x, y: F.cross_entropy(x.softmax(1), y)),
        "shifting the labels a second time": _loss(lambda x, y: F.cross_entropy(x[..., :-1], y[:, 1:])),
        "nll_loss on logits": _loss(F.nll_loss),
    },
    "encode_question": {
        "reversing before padding": lambda text, length: _question(text)[::-1] + [12] * (length - len(text)),
        "padding without reversing": lambda text, length: _question(text) + [12] * (length - len(text)),
        "padding on the left without reversing": lambda text, length: [12] * (length - len(text)) + _question(text),
    },
    "teacher_inputs": {
        "feeding the decoder its own labels": lambda targets, bos: F.pad(targets[:, 1:], (1, 0), value=bos),
        "keeping the last target": lambda targets, bos: F.pad(targets, (1, 0), value=bos),
        "shifting the wrong way": lambda targets, bos: F.pad(targets[:, 1:], (0, 1), value=bos),
    },
    "Seq2Seq": {
        "peeking at the encoder's first output": partial(_peek, summary=lambda states: states[:, 0]),
        "peeking at the mean of the encoder's outputs": partial(_peek, summary=lambda states: states.mean(1)),
        "peeking at zeros": partial(_peek, summary=lambda states: 0 * states[:, 0]),
        "a decoder that starts from zeros": partial(_peek, start=0),
        "a decoder that forgets its state after each step": partial(_peek, carry=False),
        "peeking at the decoder's own state": partial(_peek, peek=lambda summary, state: state),
        "reversing the question a second time": lambda w, source, previous: _peek(w, source.flip(1), previous),
        "returning probabilities for logits": lambda *given: _peek(*given).softmax(-1),
    },
    "accuracy": {
        "an accuracy that counts padding": partial(_accuracy, real=lambda predicted, labels, pad: labels >= 0),
        "a token accuracy that counts padding": lambda x, y, pad: (_accuracy(x, y, -1)[0], _accuracy(x, y, pad)[1]),
        "a sequence accuracy that counts padding": lambda x, y, pad: (_accuracy(x, y, pad)[0], _accuracy(x, y, -1)[1]),
        "looking for padding in the predictions": partial(_accuracy, real=lambda predicted, _, pad: predicted != pad),
        "a mean of each row's accuracy": partial(_accuracy, mean=torch.mean),
        "swapping the two accuracies": lambda *given: _accuracy(*given)[::-1],
    },
}
FORMULAS = {
    "SelfAttention": self_attention_by_formula, "FeedForward": feed_forward_by_formula, "Block": block_by_formula,
    "DecoderLM": logits_by_formula, "Seq2Seq": peek_by_formula,
}

# How many more numbers a mistaken class holds than a right one. A Seq2Seq's biases are not counted.
SURPLUSES = {
    "SelfAttention": {
        "one matrix for q, k and v": lambda E, H: -2 * E * E,
        "a shared or missing matrix": lambda E, H: -E * E,
        "nn.Linear's default bias": lambda E, H: 4 * E,
    },
    "FeedForward": {"a network without biases": lambda E: -5 * E},
    "Block": {
        "one norm for both sublayers, or a norm without weights,": lambda E, H, p: -2 * E,
        "a block whose norms have no weights": lambda E, H, p: -4 * E,
    },
    "DecoderLM": {
        "an output layer that is not tied, or a mistyped tie,": lambda V, E, H, L, P, p: V * E,
        "an output layer without a bias": lambda V, E, H, L, P, p: -V,
        "a model without a learned table of positions": lambda V, E, H, L, P, p: -P * E,
        "an extra norm": lambda V, E, H, L, P, p: 2 * E,
        "keeping the blocks in a plain list": lambda V, E, H, L, P, p: -L * (12 * E * E + 9 * E),
        "one block in every layer": lambda V, E, H, L, P, p: (1 - L) * (12 * E * E + 9 * E),
    },
    "Seq2Seq": {
        "a GRU that does not peek": lambda V, E, H: -3 * H * H,
        "an output layer that does not peek": lambda V, E, H: -V * H,
        "a decoder that does not peek": lambda V, E, H: -3 * H * H - V * H,
        "one token table for both sides": lambda V, E, H: -V * E,
    },
}
# fmt: on
