"""The faster back ends of attention: torch's kernel, ours, and the choice between them."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import InputError
from ..model.attention import attention, causal_mask
from .loading import kernel, readable, suits_processor, unobserved

FEWEST_QUERIES, FEWEST_IN_ALL = 8, 128  # below these most lanes would be idle, or the call itself would cost too much
LONGEST_UNDER_AUTOCAST = 256  # up to here our float32 beats torch's bfloat16; beyond, matrix units might win
WIDEST_REGISTER = 16  # floats


def fastest(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if not (torch.backends.cuda.flash_sdp_enabled() or torch.backends.cuda.mem_efficient_sdp_enabled()):
        return attention(q, k, v)  # the caller has turned fused kernels off, as a trace does
    attended = _tiled_if_faster(q, k, v)
    return fused(q, k, v) if attended is None else attended


def fused(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """torch's kernel, kept away from three cases that it gets wrong."""
    T, S = q.shape[-2], k.shape[-2]
    if 1 in q.stride()[:-1]:  # it scrambles the output of queries that overlap in memory
        q = q.contiguous()
    # is_causal takes the queries for the first T positions, which is wrong after a cache.
    # With fewer keys than a register holds, and no mask, NaN comes out as 0.
    if 1 < T < S or (S < WIDEST_REGISTER and q.is_cpu):
        mask = _small_mask(T, S) if S < WIDEST_REGISTER and unobserved(q) else causal_mask(T, S, q.device).to(q.dtype)
        return F.scaled_dot_product_attention(q, k, v, mask)
    return F.scaled_dot_product_attention(q, k, v, is_causal=T == S)


@cache
@torch.inference_mode(False)  # so that it can serve training too
def _small_mask(T: int, S: int) -> Tensor:
    return causal_mask(T, S, torch.device("cpu")).float()


def tiled(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The queries (B, H, T, D) are the last T positions of the keys and values (B, H, S, D)."""
    if not readable(q, k, v):
        raise InputError("the tiled back end takes plain float32 CPU tensors, and cannot be traced or mapped")
    if not _fitting(q, k, v):
        shapes = ", ".join(str(tuple(x.shape)) for x in (q, k, v))
        raise InputError(f"q must be (B, H, T, D), and k and v (B, H, S, D) with S >= T, not {shapes}")
    if not kernel():
        raise InputError("the tiled back end needs numba, in working order: install minillm-spec with its `fast` extra")
    attended = kernel().attend(q, k, v) if q.numel() else q @ k.mT @ v
    if attended is None:
        raise InputError("the tiled back end takes plain float32 CPU tensors, whose numbers are in memory")
    return attended


def _tiled_if_faster(q: Tensor, k: Tensor, v: Tensor) -> Tensor | None:
    B, H, T, D = q.shape if q.ndim == 4 else (0, 0, 0, 0)
    if B * H * T < FEWEST_IN_ALL or T < FEWEST_QUERIES or (T < 20 and k.shape[-2] > 2 * T) or D == 0:
        return None
    if autocast := q.is_cpu and torch.is_autocast_enabled("cpu"):
        if T > LONGEST_UNDER_AUTOCAST or torch.float64 in (q.dtype, k.dtype, v.dtype):
            return None
        q, k, v = q.float(), k.float(), v.float()
    if not (unobserved(q, k, v) and _fitting(q, k, v) and suits_processor() and kernel()):
        return None
    attended = kernel().attend(q, k, v)
    return attended.to(torch.get_autocast_dtype("cpu")) if autocast and attended is not None else attended


def _fitting(q: Tensor, k: Tensor, v: Tensor) -> bool:
    a, b = q.shape, k.shape
    return len(a) == len(b) == 4 and b == v.shape and a[0] == b[0] and a[1] == b[1] and a[2] <= b[2] and a[3] == b[3]
