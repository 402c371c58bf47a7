"""Gives the kernel its memory, and tells autograd about its backward pass."""

from typing import Any

import torch
from torch import Tensor

from .threads import allocate_softmax, run


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = packed(q), packed(k), packed(v)
    if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
        return Attention.apply(q, k, v)
    out = like(q)
    run(False, None, q, k, v, out)
    return out


def packed(x: Tensor) -> Tensor:
    """The kernel takes any strides, except that a position's features must be side by side."""
    return x if x.stride(-1) == 1 else x.clone(memory_format=torch.contiguous_format)


def like(x: Tensor) -> Tensor:
    """In the same layout, so that heads that were split without a copy are merged without one."""
    return packed(torch.empty_like(x))


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out, softmax = like(q), allocate_softmax(q)
        run(False, softmax, q, k, v, out)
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
        run(True, softmax, q, k, v, out, packed(d_out), *gradients)
        return gradients

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise RuntimeError('the tiled kernel has no second derivative: use backend="formula"')
