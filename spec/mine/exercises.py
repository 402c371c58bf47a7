"""Sixteen pieces of two small language models, for you to write.

Replace each `raise NotImplementedError`, in any order, and see how far you have come:

    minillm spec --mine=THIS_FILE.py

Only the names and signatures are fixed. A piece may use the others, and anything in torch.
No piece changes a tensor that it is given, and gradients must reach every weight.

Axes: B batch, T length, E width, H heads, D = E / H, V vocabulary, S question length, G answer length.
"""

import torch
from torch import Tensor, nn

# The decoder tutorial: a decoder-only transformer.


def causal_mask(T: int) -> Tensor:
    """(T, T) floats: minus infinity above the diagonal, and 0 elsewhere."""
    raise NotImplementedError


def next_token_labels(ids: Tensor) -> Tensor:
    """(B, T) ids -> (B, T) labels: at each position, the token that comes next. The last label is -100."""
    raise NotImplementedError


def split_heads(x: Tensor, heads: int) -> Tensor:
    """(B, T, E) -> (B, H, T, D). Head 0 gets each token's first D features, head 1 the next D, and so on."""
    raise NotImplementedError


def merge_heads(x: Tensor) -> Tensor:
    """(B, H, T, D) -> (B, T, E). It undoes `split_heads`."""
    raise NotImplementedError


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Three of (B, H, T, D) -> (B, H, T, D). Scaled dot-product attention, in which no query sees a later key.

    Scores may be in the thousands.
    """
    raise NotImplementedError


class SelfAttention(nn.Module):
    """Causal multi-head attention. Queries, keys, values and the output each have an (E, E) matrix, and no bias."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        """(B, T, E) -> (B, T, E)"""
        raise NotImplementedError


class FeedForward(nn.Module):
    """Two linear layers with biases, and ReLU between them. In the middle it is four times wider."""

    def __init__(self, width: int) -> None:
        super().__init__()
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        """(B, T, E) -> (B, T, E)"""
        raise NotImplementedError


class Block(nn.Module):
    """Self-attention, then the feed-forward network.

    Each one's output goes through dropout and is added to its input. A LayerNorm of its own follows each sum.
    """

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        """(B, T, E) -> (B, T, E)"""
        raise NotImplementedError


class DecoderLM(nn.Module):
    """A token's vector plus its position's learned vector, then the blocks, then an output layer.

    There are `context` positions. The output layer has a bias, and its matrix is the token table itself.
    Initialise the weights as you like.
    """

    def __init__(self, vocab_size: int, width: int, heads: int, layers: int, context: int, dropout: float) -> None:
        super().__init__()
        raise NotImplementedError

    def forward(self, ids: Tensor) -> Tensor:
        """(B, T) ids -> (B, T, V) logits"""
        raise NotImplementedError


def next_token_probabilities(logits: Tensor, temperature: float, top_k: int | None, top_p: float | None) -> Tensor:
    """(B, V) logits -> (B, V) probabilities to sample from, at a temperature above 0.

    Keep the `top_k` likeliest tokens. Of those, keep the fewest likeliest that hold a share `top_p` of their
    probability. None means no such filter, and `top_k` is at most V. Each row sums to 1.
    """
    raise NotImplementedError


def generate(model: nn.Module, ids: Tensor, max_new_tokens: int, context: int) -> Tensor:
    """(B, T) prompts -> (B, T + max_new_tokens). Append the likeliest next token, again and again, without dropout.

    `model(ids)` gives (B, T, V) logits. Show it the latest `context` tokens, or all if there are fewer.
    """
    raise NotImplementedError


def train_step(model: nn.Module, optimizer: torch.optim.Optimizer, ids: Tensor, labels: Tensor) -> float:
    """One update, on the mean cross-entropy of `model(ids)` against (B, T) labels. Returns that loss.

    The labels are as `next_token_labels` gives them, and one of -100 does not count.
    """
    raise NotImplementedError


# The peek tutorial: a GRU that learns to add.


def encode_question(text: str, length: int) -> list[int]:
    """A question such as "12+8" as `length` ids: padded on the right, and then reversed.

    Each digit is its own id, "+" is 10, "=" is 11, and the padding is 12.
    """
    raise NotImplementedError


def teacher_inputs(targets: Tensor, bos_id: int) -> Tensor:
    """(B, G) true answers -> (B, G) inputs for the decoder: `bos_id`, and then the true previous token."""
    raise NotImplementedError


class Seq2Seq(nn.Module):
    """An encoder and a decoder, each with its own token table and one GRU layer, and an output layer with a bias.

    The encoder's final state is the summary of the question. The decoder starts from it, and peeks at it twice in
    every step: beside the token's vector, into the GRU, and beside the GRU's output, into the output layer.
    """

    def __init__(self, vocab_size: int, width: int, hidden: int) -> None:
        super().__init__()
        raise NotImplementedError

    def forward(self, source: Tensor, previous: Tensor) -> Tensor:
        """(B, S) questions and (B, G) teacher inputs -> (B, G, V) logits"""
        raise NotImplementedError


def accuracy(predicted: Tensor, labels: Tensor, pad_id: int) -> tuple[float, float]:
    """Two of (B, G) ids -> (token accuracy, sequence accuracy). Neither looks where the label is padding.

    The first is the share of all the batch's tokens that are right; the second, of its rows that are wholly right.
    """
    raise NotImplementedError
