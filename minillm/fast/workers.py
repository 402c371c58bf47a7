"""What each thread runs: it reads a job, which is an array of integers, and does its share of the work.

Importing this file compiles the whole kernel, or loads it from numba's cache.
"""

import zlib
from pathlib import Path
from typing import Any

from numba import cfunc, int64, types, void

from .few_rows import GROUP, project
from .products import OPTIONS, Matrix, compiled
from .tiles import backward, forward
from .vectors import LANES, floats_at, floats_of, tile_at

Job = Any
FORWARD, BACKWARD, LINEAR = range(3)  # a job starts with its kind and the number of workers

# An attention job goes on with these, and then the address and three strides of each tensor.
BATCH, HEADS, QUERIES, KEYS, FEATURES, SOFTMAX, SCRATCH, SCRATCH_EACH, TENSORS = range(2, 11)


@compiled
def share(tasks: int, begin: int, end: int, job: Job) -> range:
    """The tasks of the workers from `begin` up to `end`."""
    return range(tasks * begin // job[1], tasks * end // job[1])


@compiled
def matrix(job: Job, tensor: int, head: int) -> Matrix:
    at = TENSORS + 4 * tensor
    return floats_at(job[at]) + (head // job[HEADS] * job[at + 1] + head % job[HEADS] * job[at + 2]), job[at + 3]


@compiled
def forward_share(begin: int, end: int, job: Job) -> None:
    T, S, D = job[QUERIES], job[KEYS], job[FEATURES]
    tiles, scratch = (T + LANES - 1) // LANES, tile_at(job[SCRATCH]) + begin * job[SCRATCH_EACH]
    for task in share(job[BATCH] * job[HEADS] * tiles, begin, end, job):
        head, turn = task // tiles, task % tiles
        n = tiles - 1 - turn // 2 if turn % 2 else turn // 2  # late tiles cost more, so take both ends in turn
        q, k, v, out = matrix(job, 0, head), matrix(job, 1, head), matrix(job, 2, head), matrix(job, 3, head)
        softmax = floats_at(job[SOFTMAX]) + 2 * LANES * (head * tiles + n) if job[SOFTMAX] else floats_of(scratch)
        forward(q, k, v, out, softmax, scratch, n * LANES, T, S, D)


@compiled
def backward_share(begin: int, end: int, job: Job) -> None:
    T, S, D = job[QUERIES], job[KEYS], job[FEATURES]
    tiles, scratch = (T + LANES - 1) // LANES, tile_at(job[SCRATCH]) + begin * job[SCRATCH_EACH]
    for head in share(job[BATCH] * job[HEADS], begin, end, job):
        q, k, v, out = matrix(job, 0, head), matrix(job, 1, head), matrix(job, 2, head), matrix(job, 3, head)
        d_out, d_q, d_k, d_v = matrix(job, 4, head), matrix(job, 5, head), matrix(job, 6, head), matrix(job, 7, head)
        softmax = floats_at(job[SOFTMAX]) + 2 * LANES * head * tiles
        backward(q, k, v, out, d_out, d_q, d_k, d_v, softmax, scratch, T, S, D)


@compiled
def linear_share(begin: int, end: int, job: Job) -> None:
    rows, M, N = job[2], job[3], job[4]
    out, x, weight, bias = floats_at(job[5]), floats_at(job[6]), floats_at(job[7]), floats_at(job[8])
    for n in share(N // GROUP + N % GROUP, begin, end, job):  # with a remainder, a few outputs are computed twice
        project(out + n, x, weight + n * M, bias + n, job[8] != 0, rows, M, N)


def compile_worker() -> Any:
    # numba's disk cache watches only this file, but its key includes the values that a function closes over.
    version = zlib.crc32(b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py"))))

    def worker(begin: int, end: int, job: Job) -> None:
        _ = version
        if job[0] == FORWARD:
            forward_share(begin, end, job)
        elif job[0] == BACKWARD:
            backward_share(begin, end, job)
        else:
            linear_share(begin, end, job)

    signature = void(int64, int64, types.CPointer(int64))
    try:
        return cfunc(signature, cache=True, **OPTIONS)(worker)
    except (RuntimeError, OSError):  # neither the package nor the user's cache folder can be written
        return cfunc(signature, **OPTIONS)(worker)


worker = compile_worker()
