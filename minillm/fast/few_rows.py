"""A linear layer for the few rows of a generation step, which should cost no more than reading each weight once."""

from numba import float32

from .products import Floats, compiled
from .vectors import LANES, ROWS, multiply_add, read, registers, splat, split_at, sum_of_lanes

GROUP = ROWS // 2  # outputs worked on together, each for two rows


@compiled
def project(out: Floats, x: Floats, weight: Floats, bias: Floats, biased: bool, rows: int, M: int, N: int) -> None:
    """GROUP of the N columns of x @ weight.T + bias. The rows of x and weight hold M >= LANES floats.

    The columns lie far apart, so that successive calls read memory in long straight runs.
    """
    sums, odd, apart = registers(), M % LANES, N // GROUP
    for row in range(0, rows, 2):
        other = min(row + 1, rows - 1)
        upper, lower = x + row * M, x + other * M
        for n in range(GROUP):
            sums[n] = split_at(odd, read(weight + n * apart * M) * read(upper), splat(0))
            sums[GROUP + n] = split_at(odd, read(weight + n * apart * M) * read(lower), splat(0))
        for m in range(odd, M, LANES):
            for n in range(GROUP):
                weights = read(weight + (n * apart * M + m))
                sums[n] = multiply_add(weights, read(upper + m), sums[n])
                sums[GROUP + n] = multiply_add(weights, read(lower + m), sums[GROUP + n])
        for n in range(GROUP):
            start = bias[n * apart] if biased else float32(0)
            out[row * N + n * apart] = start + sum_of_lanes(sums[n])
            out[other * N + n * apart] = start + sum_of_lanes(sums[GROUP + n])
