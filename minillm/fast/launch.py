"""Turns tensors into jobs, and runs them on torch's own threads, so that no second pool competes for the cores."""

import ctypes
import math
import struct
import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..model.attention import causal_mask
from .loading import plain
from .tiles import backward_scratch, forward_scratch
from .vectors import LANES
from .workers import BACKWARD, FORWARD, LINEAR, worker

WORKER, VECTOR_BYTES = worker.address, 4 * LANES
SMALL_ATTENTION, SMALL_LINEAR = 5_000, 300_000  # amounts of work that are not worth waking a thread for

# at::parallel_for(begin, end, grain, function, argument), in torch's stable C interface since 2.10
parallel_for = ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__).torch_parallel_for
parallel_for.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p, ctypes.c_char_p]


class Unreadable(Exception):
    """A tensor's numbers are not where its address says, so torch must do the work."""


def address(x: Tensor, shape: tuple[int, ...]) -> int:
    """The only way from a tensor to the kernel, which trusts it to find float32 numbers of this shape there."""
    try:
        start, is_whole = x.data_ptr(), x.shape == shape
    except RuntimeError:  # it has no memory of its own: sparse, or a batch of gradients
        raise Unreadable from None
    if not (plain(x) and is_whole and start) or x.is_neg():  # autograd's lazy zeros have the address 0
        raise Unreadable
    return start


def run(*job: int) -> None:
    if parallel_for(0, job[1], 1, WORKER, struct.pack(f"{len(job)}q", *job)):
        raise RuntimeError("torch could not run the kernel on its threads")


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """(B, 1, M) -> (B, 1, N)."""
    B, (N, M) = x.shape[0], weight.shape
    out = x.new_empty(B, 1, N)
    x, weight, bias = x.contiguous(), weight.contiguous(), None if bias is None else bias.contiguous()
    try:
        if M < LANES or N < LANES:
            raise Unreadable
        given = address(x, (B, 1, M)), address(weight, (N, M)), 0 if bias is None else address(bias, (N,))
        workers = torch.get_num_threads() if (B + 2) * M * N > SMALL_LINEAR else 1
        run(LINEAR, workers, B, M, N, address(out, (B, 1, N)), *given)
    except Unreadable:
        return F.linear(x, weight, bias)
    return out


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor | None:
    """None if the kernel cannot read these tensors."""
    try:
        q, k, v = packed(q), packed(k), packed(v)
        if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
            return Attention.apply(q, k, v)
        out = like(q)
        run_attention(FORWARD, q.shape, k.shape[2], None, q, k, v, out)
    except Unreadable:
        return None
    return out


def run_attention(kind: int, shape: torch.Size, S: int, softmax: Tensor | None, *tensors: Tensor) -> None:
    """`tensors` are q, k, v and the output and, for the backward pass, the gradients of the output, q, k and v."""
    B, H, T, D = shape
    workers = torch.get_num_threads() if B * H * (T // LANES + 1) * S * (D + 8) > SMALL_ATTENTION else 1
    each = forward_scratch(D) if kind == FORWARD else backward_scratch(T, D)
    size = (workers * each + 1) * LANES
    scratch = torch.empty(size, dtype=torch.float32, device="cpu")
    aligned = (address(scratch, (size,)) + VECTOR_BYTES - 1) & -VECTOR_BYTES
    kept = 0 if softmax is None else address(softmax, (softmax_size(shape),))
    job, keys = [kind, workers, B, H, T, S, D, kept, aligned, each], (B, H, S, D)
    for tensor, expected in zip(tensors, (shape, keys, keys, shape, shape, shape, keys, keys), strict=False):
        job += address(tensor, expected), *tensor.stride()[:3]
    run(*job)


def softmax_size(shape: torch.Size) -> int:
    """Two numbers a query, in whole tiles."""
    B, H, T, _ = shape
    return 2 * B * H * (T + LANES)


def packed(x: Tensor) -> Tensor:
    """The kernel takes any strides, except that a position's features must be side by side."""
    if x.layout is not torch.strided:
        raise Unreadable
    return x if x.stride(-1) == 1 else x.clone(memory_format=torch.contiguous_format)


def like(x: Tensor) -> Tensor:
    """In the same layout, so that heads that were split without a copy are merged without one."""
    return packed(torch.empty_like(x))


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        ctx.shape, ctx.keys = q.shape, k.shape[2]
        out, softmax = like(q), q.new_empty(softmax_size(q.shape))
        run_attention(FORWARD, q.shape, k.shape[2], softmax, q, k, v, out)
        ctx.save_for_backward(softmax, q, k, v, out)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, ...]:
        """Hooks and casts may have changed what was saved, so none of it is taken on trust."""
        saved = ctx.saved_tensors
        for x in saved:
            x.as_strided(
                x.shape, x.stride()
            )  # raises if its memory has been freed since, which torch would not survive
        if not torch.is_grad_enabled():  # under create_graph=True, the gradients need gradients of their own
            try:
                softmax, q, k, v, out, d_packed = map(packed, (*saved, d_out))
                gradients = like(q), like(k), like(v)
                run_attention(BACKWARD, ctx.shape, ctx.keys, softmax, q, k, v, out, d_packed, *gradients)
                return gradients
            except Unreadable:
                pass
        return gradients_by_torch(d_out.to_dense(), *saved[1:4])


def gradients_by_torch(d_out: Tensor, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
    root = math.sqrt(q.size(-1))
    weights = (q @ k.mT / root + causal_mask(q.size(-2), k.size(-2), q.device)).softmax(-1)
    d_weights = d_out @ v.mT
    d_scores = weights * (d_weights - (weights * d_weights).sum(-1, keepdim=True)) / root
    return d_scores @ k, d_scores.mT @ q, weights.mT @ d_out
