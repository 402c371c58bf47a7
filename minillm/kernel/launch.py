"""Turns tensors into jobs, and runs them on torch's own threads, so that no second pool competes for the cores."""

import ctypes
import struct
import sys
from typing import Any

import torch
from torch import Tensor

from .tiles import backward_scratch, forward_scratch
from .vectors import LANES
from .workers import BACKWARD, FORWARD, LINEAR, worker

WORKER, VECTOR_BYTES = worker.address, 4 * LANES
SMALL_ATTENTION, SMALL_LINEAR = 5_000, 300_000  # amounts of work that are not worth waking a thread for

# at::parallel_for(begin, end, grain, function, argument), in torch's stable C interface since 2.10
parallel_for = ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__).torch_parallel_for
parallel_for.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p, ctypes.c_char_p]


def run(*job: int) -> None:
    if parallel_for(0, job[1], 1, WORKER, struct.pack(f"{len(job)}q", *job)):
        raise RuntimeError("torch could not run the kernel on its threads")


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """(B, 1, M) -> (B, 1, N). All three tensors must be contiguous."""
    B, (N, M) = x.shape[0], weight.shape
    out = x.new_empty(B, 1, N)
    workers = torch.get_num_threads() if (B + 2) * M * N > SMALL_LINEAR else 1
    addresses = out.data_ptr(), x.data_ptr(), weight.data_ptr(), 0 if bias is None else bias.data_ptr()
    run(LINEAR, workers, B, M, N, *addresses)
    return out


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = packed(q), packed(k), packed(v)
    if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
        return Attention.apply(q, k, v)
    out = like(q)
    run_attention(FORWARD, None, q, k, v, out)
    return out


def run_attention(kind: int, softmax: Tensor | None, q: Tensor, k: Tensor, *others: Tensor) -> None:
    (B, H, T, D), S = q.shape, k.shape[2]
    workers = torch.get_num_threads() if B * H * (T // LANES + 1) * S * (D + 8) > SMALL_ATTENTION else 1
    each = forward_scratch(D) if kind == FORWARD else backward_scratch(T, D)
    scratch = q.new_empty((workers * each + 1) * LANES)
    aligned = (scratch.data_ptr() + VECTOR_BYTES - 1) & -VECTOR_BYTES
    job = [kind, workers, B, H, T, S, D, 0 if softmax is None else softmax.data_ptr(), aligned, each]
    for tensor in (q, k, *others):
        batch, head, position, _ = tensor.stride()
        job += tensor.data_ptr(), batch, head, position
    run(*job)


def packed(x: Tensor) -> Tensor:
    """The kernel takes any strides, except that a position's features must be side by side."""
    return x if x.stride()[3] == 1 else x.clone(memory_format=torch.contiguous_format)


def like(x: Tensor) -> Tensor:
    """In the same layout, so that heads that were split without a copy are merged without one."""
    return packed(torch.empty_like(x))


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        B, H, T, _ = q.shape
        out, softmax = like(q), q.new_empty(2 * B * H * (T + LANES))
        run_attention(FORWARD, softmax, q, k, v, out)
        ctx.save_for_backward(softmax, q, k, v, out)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, ...]:
        if torch.is_grad_enabled():  # create_graph=True: the gradients must not pass for constants
            return Gradients.apply(d_out, *ctx.saved_tensors)
        return Gradients.forward(None, d_out, *ctx.saved_tensors)


class Gradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, d_out: Tensor, softmax: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> Any:
        gradients = like(q), like(k), like(v)
        run_attention(BACKWARD, softmax, q, k, v, out, packed(d_out), *gradients)
        return gradients

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise RuntimeError('the tiled kernel has no second derivative: use backend="formula"')
