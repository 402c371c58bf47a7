"""A tiled causal attention kernel for the CPU. This file says when it applies, and loads numba only then.

Read tiles.py first. It is built on products.py and vectors.py, and reaches torch through threads.py and autograd.py.
"""

from functools import cache
from types import ModuleType

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..limits import InputError


def tiled_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Queries (B, H, T, D) are the last T positions of the keys and values (B, H, S, D)."""
    if not (readable(q, k, v) and fits(q, k, v)):
        raise InputError("the tiled back end takes plain float32 CPU tensors")
    if not q.numel():
        return q + k[:, :, :0].sum() + v[:, :, :0].sum()
    return kernel().attend(q, k, v)


def fits(q: Tensor, k: Tensor, v: Tensor) -> bool:
    a, b = q.shape, k.shape
    return len(a) == len(b) == 4 and b == v.shape and a[0] == b[0] and a[1] == b[1] and a[2] <= b[2] and a[3] == b[3]


def readable(*tensors: Tensor) -> bool:
    """The kernel reads memory behind torch's back, where no tracer, transform or tensor subclass could follow."""
    if torch.compiler.is_compiling():
        return False
    for x in tensors:
        if type(x) not in (Tensor, torch.nn.Parameter) or x.dtype is not torch.float32 or not x.is_cpu:
            return False
    return not (
        torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or forward_ad._current_level >= 0
    )


@cache
def kernel() -> ModuleType:
    from . import autograd

    return autograd
