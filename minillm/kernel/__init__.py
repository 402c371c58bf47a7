"""Fast CPU routines, compiled by numba. This file says when they apply, and loads numba only then.

Read tiles.py first. It is built on products.py and vectors.py, and reaches torch through workers.py and launch.py.
"""

import warnings
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from ..limits import InputError


def tiled_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The queries (B, H, T, D) are the last T positions of the keys and values (B, H, S, D)."""
    if not readable(q, k, v):
        raise InputError("the tiled back end takes plain float32 CPU tensors, and cannot be compiled, traced or mapped")
    if not fitting(q, k, v):
        shapes = ", ".join(str(tuple(x.shape)) for x in (q, k, v))
        raise InputError(f"q must be (B, H, T, D), and k and v (B, H, S, D) with S >= T, not {shapes}")
    if not kernel():
        raise InputError("the tiled back end needs numba, in working order: install minillm-spec with its `fast` extra")
    attended = kernel().attend(q, k, v) if q.numel() else q @ k.mT @ v
    if attended is None:
        raise InputError("the tiled back end takes plain float32 CPU tensors, whose numbers are in memory")
    return attended


def tiled_if_faster(q: Tensor, k: Tensor, v: Tensor) -> Tensor | None:
    """With few queries most lanes would be idle, and with little work the call itself would cost too much."""
    if q.ndim != 4:
        return None
    B, H, T, D = q.shape
    if T < 20 or B * H * T < 88 or D == 0:
        return None
    if autocast := q.is_cpu and torch.is_autocast_enabled("cpu"):
        # On short sequences float32 here beats torch's bfloat16. On long ones, matrix units could turn that round.
        if T > 256 or torch.float64 in (q.dtype, k.dtype, v.dtype):
            return None
        q, k, v = q.float(), k.float(), v.float()
    if not (unobserved(q, k, v) and fitting(q, k, v) and suits_processor() and kernel()):
        return None
    attended = kernel().attend(q, k, v)
    return attended.to(torch.get_autocast_dtype("cpu")) if autocast and attended is not None else attended


def fitting(q: Tensor, k: Tensor, v: Tensor) -> bool:
    a, b = q.shape, k.shape
    return len(a) == len(b) == 4 and b == v.shape and a[0] == b[0] and a[1] == b[1] and a[2] <= b[2] and a[3] == b[3]


def plain(x: Tensor) -> bool:
    return type(x) in (Tensor, nn.Parameter) and x.dtype is torch.float32 and x.is_cpu


def readable(*tensors: Tensor) -> bool:
    """The kernel reads memory behind torch's back, where no tracer, transform or tensor subclass could follow."""
    return not (
        torch.compiler.is_compiling()
        or not all(map(plain, tensors))
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or forward_ad._current_level >= 0
    )


def unobserved(*tensors: Tensor) -> bool:
    """Nor is anything watching torch's functions."""
    return readable(*tensors) and not torch.overrides.has_torch_function(tensors)


@cache
def suits_processor() -> bool:
    """The kernel is correct anywhere, but is known to beat torch only on x86 with AVX2 or AVX-512."""
    try:
        from numba import config

        from .vectors import FEATURES
    except Exception:  # no numba, or one that does not run here
        return False
    return "+avx2" in FEATURES and "+fma" in FEATURES and not config.DISABLE_JIT  # type: ignore[attr-defined]


@cache
def kernel() -> Any:
    try:
        return import_module(".launch", __name__)
    except ModuleNotFoundError:
        return None
    except Exception as error:  # such as a damaged cache file, or a torch whose thread pool cannot be found
        warnings.warn(f"minillm's kernel did not load, so torch's is used: {error!r}", stacklevel=1)
        return None
