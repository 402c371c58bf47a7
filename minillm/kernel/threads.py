"""Deals the heads out to torch's own threads, so that there is no second pool to compete with them."""

import ctypes
import struct
import sys
import zlib
from pathlib import Path
from typing import Any

import torch
from numba import cfunc, int64, types, void
from torch import Tensor

from .products import OPTIONS, Matrix, compiled
from .tiles import backward, backward_scratch, forward, forward_scratch
from .vectors import LANES, floats_at, tile_at

# A job is an array of integers: these ten, then the address and three strides of each tensor.
BACKWARD, BATCH, HEADS, QUERIES, KEYS, FEATURES, WORKERS, SOFTMAX, SCRATCH, SCRATCH_EACH, TENSORS = range(11)
Job = Any
VECTOR_BYTES = 4 * LANES
SMALL = 1500  # vector operations that are not worth waking a thread for

# at::parallel_for, from the stable C interface of torch 2.10: (begin, end, grain, function, argument)
parallel_for = ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__).torch_parallel_for
parallel_for.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p, ctypes.c_char_p]


@compiled
def matrix(job: Job, tensor: int, head: int) -> Matrix:
    at = TENSORS + 4 * tensor
    return floats_at(job[at]) + (head // job[HEADS] * job[at + 1] + head % job[HEADS] * job[at + 2]), job[at + 3]


@compiled
def forward_share(begin: int, end: int, job: Job) -> None:
    T, S, D = job[QUERIES], job[KEYS], job[FEATURES]
    tiles = (T + LANES - 1) // LANES
    tasks, scratch = job[BATCH] * job[HEADS] * tiles, tile_at(job[SCRATCH]) + begin * job[SCRATCH_EACH]
    for task in range(tasks * begin // job[WORKERS], tasks * end // job[WORKERS]):
        head, turn = task // tiles, task % tiles
        n = tiles - 1 - turn // 2 if turn % 2 else turn // 2  # late tiles cost more, so take both ends in turn
        q, k, v, out = matrix(job, 0, head), matrix(job, 1, head), matrix(job, 2, head), matrix(job, 3, head)
        softmax = tile_at(job[SOFTMAX]) + 2 * (head * tiles + n) if job[SOFTMAX] else scratch
        forward(q, k, v, out, softmax, scratch, n * LANES, T, S, D)


@compiled
def backward_share(begin: int, end: int, job: Job) -> None:
    T, S, D = job[QUERIES], job[KEYS], job[FEATURES]
    heads, scratch = job[BATCH] * job[HEADS], tile_at(job[SCRATCH]) + begin * job[SCRATCH_EACH]
    for head in range(heads * begin // job[WORKERS], heads * end // job[WORKERS]):
        q, k, v, out = matrix(job, 0, head), matrix(job, 1, head), matrix(job, 2, head), matrix(job, 3, head)
        d_out, d_q, d_k, d_v = matrix(job, 4, head), matrix(job, 5, head), matrix(job, 6, head), matrix(job, 7, head)
        softmax = tile_at(job[SOFTMAX]) + 2 * head * ((T + LANES - 1) // LANES)
        backward(q, k, v, out, d_out, d_q, d_k, d_v, softmax, scratch, T, S, D)


def compile_workers() -> Any:
    # numba's disk cache watches only this file, but its key includes the values that a function closes over.
    version = zlib.crc32(b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py"))))

    def work(begin: int, end: int, job: Job) -> None:
        _ = version
        if job[BACKWARD]:
            backward_share(begin, end, job)
        else:
            forward_share(begin, end, job)

    signature = void(int64, int64, types.CPointer(int64))
    try:
        return cfunc(signature, cache=True, **OPTIONS)(work)
    except (RuntimeError, OSError):  # neither the package nor the user's cache folder can be written
        return cfunc(signature, **OPTIONS)(work)


work = compile_workers()


def allocate(vectors: int) -> Tensor:
    """With one to spare, so that they can start at a multiple of their size."""
    return torch.empty((vectors + 1) * LANES, dtype=torch.float32, device="cpu")


def aligned(memory: Tensor) -> int:
    return (memory.data_ptr() + VECTOR_BYTES - 1) & -VECTOR_BYTES


def allocate_softmax(q: Tensor) -> Tensor:
    """What the forward pass leaves for the backward one: two numbers a query."""
    B, H, T, _ = q.shape
    return allocate(2 * B * H * (T // LANES + 1))


def run(is_backward: bool, softmax: Tensor | None, *tensors: Tensor) -> None:
    """The tensors are q, k, v and out, then for the backward pass the gradients of out, q, k and v."""
    (B, H, T, D), S = tensors[0].shape, tensors[1].shape[2]
    workers = torch.get_num_threads() if B * H * (T // LANES + 1) * S * (D + 8) > SMALL else 1
    each = backward_scratch(T, D) if is_backward else forward_scratch(D)
    scratch = allocate(workers * each)
    job = [is_backward, B, H, T, S, D, workers, 0 if softmax is None else aligned(softmax), aligned(scratch), each]
    for tensor in tensors:
        job += tensor.data_ptr(), *tensor.stride()[:3]
    if parallel_for(0, workers, 1, work.address, struct.pack(f"{len(job)}q", *job)):
        raise RuntimeError("torch could not run the attention kernel on its threads")
