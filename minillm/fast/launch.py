"""Turns tensors into jobs, and runs them on torch's own threads, so that no second pool competes for the cores."""

import struct
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ..model.attention import causal_mask
from .loading import Unreadable, address, parallel_for
from .products import Job, Matrix, compiled, entry_point, share
from .tiles import backward, forward, scratch_for
from .vectors import LANES, floats_at, floats_of, tile_at

SMALL_ATTENTION = 5_000  # an amount of work that is not worth waking a thread for
FEWEST_TASKS = 8  # that the backward pass of a few long heads is cut into
FORWARD, BACKWARD = range(2)  # a job starts with its kind and the number of workers
# It goes on with these, and then the address and three strides of each tensor.
BATCH, HEADS, QUERIES, KEYS, FEATURES, SOFTMAX, SCRATCH, SCRATCH_EACH, PARTS, TENSORS = range(2, 12)


@compiled
def matrix(job: Job, tensor: int, head: int) -> Matrix:
    at = TENSORS + 4 * tensor
    return floats_at(job[at]) + (head // job[HEADS] * job[at + 1] + head % job[HEADS] * job[at + 2]), job[at + 3]


@compiled
def work(begin: int, end: int, job: Job) -> None:
    """A task is a tile of queries or, backwards, one of the PARTS of a head's keys, with a d_q of its own."""
    T, S, D = job[QUERIES], job[KEYS], job[FEATURES]
    tiles, scratch = (T + LANES - 1) // LANES, tile_at(job[SCRATCH]) + begin * job[SCRATCH_EACH]
    turns = tiles if job[0] == FORWARD else job[PARTS]
    for task in share(job[BATCH] * job[HEADS] * turns, begin, end, job):
        head, turn = task // turns, task % turns
        q, k, v, out = matrix(job, 0, head), matrix(job, 1, head), matrix(job, 2, head), matrix(job, 3, head)
        softmax = floats_at(job[SOFTMAX]) + 2 * LANES * head * tiles
        if job[0] == FORWARD:
            n = tiles - 1 - turn // 2 if turn % 2 else turn // 2  # late tiles cost more, so take both ends in turn
            kept = softmax + 2 * LANES * n if job[SOFTMAX] else floats_of(scratch)
            forward(q, k, v, out, kept, scratch, n * LANES, T, S, D)
        else:
            d_out, d_k, d_v = matrix(job, 4, head), matrix(job, 6, head), matrix(job, 7, head)
            d_q, keys = matrix(job, 5, head + turn * job[BATCH] * job[HEADS]), range(turn * LANES, S, turns * LANES)
            backward(q, k, v, out, d_out, d_q, d_k, d_v, softmax, scratch, T, S, D, keys)


worker = entry_point(work)  # compiled now, or loaded from numba's cache


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor | None:
    """None if the kernel cannot read these tensors."""
    with suppress(Unreadable):
        q, k, v = packed(q), packed(k), packed(v)
        if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
            return Attention.apply(q, k, v)
        out = packed(torch.empty_like(q))  # so heads that were split without a copy are merged without one
        run(FORWARD, q.shape, k.shape[2], 1, None, q, k, v, out)
        return out
    return None


def run(kind: int, shape: torch.Size, S: int, parts: int, softmax: Tensor | None, *tensors: Tensor) -> None:
    """`tensors` are q, k, v and the output and, for the backward pass, the gradients of the output, q, k and v."""
    B, H, T, D = shape
    workers = torch.get_num_threads() if B * H * (T // LANES + 1) * S * (D + 8) > SMALL_ATTENTION else 1
    each = scratch_for(T if kind == BACKWARD else 0, D)
    scratch = torch.empty((workers * each + 1) * LANES, dtype=torch.float32, device="cpu")
    aligned = (scratch.data_ptr() + 4 * LANES - 1) & -4 * LANES
    kept = 0 if softmax is None else address(softmax, (2 * B * H * (T + LANES),))  # two numbers a query
    job, keys, shares = [kind, workers, B, H, T, S, D, kept, aligned, each, parts], (B, H, S, D), (parts * B, H, T, D)
    for tensor, expected in zip(tensors, (shape, keys, keys, shape, shape, shares, keys, keys), strict=False):
        job += address(tensor, expected), *tensor.stride()[:3]
    if parallel_for()(0, workers, 1, worker.address, struct.pack(f"{len(job)}q", *job)):
        raise RuntimeError("torch could not run the kernel on its threads")


def packed(x: Tensor) -> Tensor:
    """The kernel takes any strides, except that a position's features must be side by side."""
    if x.layout is not torch.strided:
        raise Unreadable
    return x if x.stride(-1) == 1 else x.clone(memory_format=torch.contiguous_format)


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        ctx.shape, ctx.keys = q.shape, k.shape[2]
        out, softmax = packed(torch.empty_like(q)), q.new_empty(2 * q.size(0) * q.size(1) * (q.size(2) + LANES))
        run(FORWARD, q.shape, k.shape[2], 1, softmax, q, k, v, out)
        ctx.save_for_backward(softmax, q, k, v, out)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, ...]:
        """Hooks and casts may have changed what was saved, so none of it is taken on trust."""
        saved = ctx.saved_tensors
        for x in saved:
            x.as_strided(x.shape, x.stride())  # raises if its memory was freed, which torch would not survive
        if not torch.is_grad_enabled():  # under create_graph=True, the gradients need gradients of their own
            with suppress(Unreadable):
                softmax, q, k, v, out, d_packed = map(packed, (*saved, d_out))
                B, H, T, D = ctx.shape
                parts = max(1, min(FEWEST_TASKS // (B * H), T // 256))  # not by the threads, which may change no bit
                d_k, d_v = packed(torch.empty_like(k)), packed(torch.empty_like(v))
                d_q = packed(torch.empty_like(q)) if parts == 1 else q.new_empty(parts * B, H, T, D)
                run(BACKWARD, ctx.shape, ctx.keys, parts, softmax, q, k, v, out, d_packed, d_q, d_k, d_v)
                return d_q if parts == 1 else d_q.view(parts, B, H, T, D).sum(dim=0), d_k, d_v
        return gradients_by_torch(d_out.to_dense(), *saved[1:4])


def gradients_by_torch(d_out: Tensor, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
    root = q.size(-1) ** 0.5
    weights = (q @ k.mT / root + causal_mask(q.size(-2), k.size(-2), q.device)).softmax(-1)
    d_weights = d_out @ v.mT
    d_scores = weights * (d_weights - (weights * d_weights).sum(-1, keepdim=True)) / root
    return d_scores @ k, d_scores.mT @ q, weights.mT @ d_out
