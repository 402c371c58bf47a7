"""A linear layer, attention and a norm, for a generation step. They read weights and caches that are kept in tiles."""

import math

from numba import float32
from numba.extending import register_jitable

from .products import OPTIONS, Floats, Matrix, Tile, compiled, multiply
from .tiles import KEYS, LOG2_E, LOWEST
from .vectors import LANES, exp2, floats_of, maximum, most_of, multiply_add, read, splat, split_at, sum_of, write


@compiled
def project(out: Matrix, x: Matrix, weights: Tile, bias: Floats, rows: int, M: int, count: int, sums: Tile) -> None:
    """`count` columns of x @ weight.T + bias, each in a lane."""
    for first in range(0, rows, KEYS):
        multiply(sums, False, x[0] + first * x[1], x[1], 1, weights, min(KEYS, rows - first), M, M)
        for row in range(min(KEYS, rows - first)):
            target = out[0] + (first + row) * out[1]
            if count == LANES:
                write(target, sums[row] + read(bias))
            for lane in range(count % LANES):
                target[lane] = floats_of(sums + row)[lane] + bias[lane]


@compiled
def remember(cache: Tile, k: Floats, v: Floats, position: int, D: int) -> None:
    """A head's cache has a lane for each position: D vectors of keys and D of values, for each LANES positions."""
    tile, lane = cache + position // LANES * 2 * D, position % LANES
    for d in range(0 if lane else 2 * D):
        tile[d] = splat(0)
    for d in range(D):
        floats_of(tile + d)[lane], floats_of(tile + (D + d))[lane] = k[d], v[d]


@compiled
def attend_once(out: Floats, q: Floats, cache: Tile, S: int, D: int, scores: Tile) -> None:
    """One query, on the first S positions of a head's cache."""
    tiles, tops, total = (S + LANES - 1) // LANES, splat(LOWEST), splat(0)
    for n in range(tiles):
        multiply(scores + n, False, q, 0, 1, cache + 2 * D * n, 1, D, D)
        scores[n] = split_at(S - n * LANES, scores[n], splat(-math.inf))
        tops = maximum(scores[n], tops)
    top = splat(most_of(tops))
    for n in range(tiles):
        scores[n] = exp2((scores[n] - top) * splat(LOG2_E / math.sqrt(D)))
        total = total + scores[n]
    share = float32(1) / sum_of(total)
    for d in range(D):
        mixed = splat(0)
        for n in range(tiles):
            mixed = multiply_add(scores[n], cache[2 * D * n + D + d], mixed)
        out[d] = share * sum_of(mixed)


@register_jitable(fastmath={"reassoc"}, no_cfunc_wrapper=True, **OPTIONS)  # so that its sums can use vectors
def normalise(out: Floats, x: Floats, gain: Floats, bias: Floats, epsilon: float, E: int) -> None:
    total = squares = float32(0)
    for i in range(E):
        total += x[i]
    mean = total / float32(E)
    for i in range(E):
        squares += (x[i] - mean) * (x[i] - mean)
    scale = float32(1) / math.sqrt(squares / float32(E) + epsilon)
    for i in range(E):
        out[i] = (x[i] - mean) * scale * gain[i] + bias[i]


@compiled
def best_of(logits: Floats, V: int) -> int:
    """As `argmax`: the first NaN, or else the first of the largest."""
    best = token = 0
    while token < V and logits[best] == logits[best]:
        best, top = token, logits[token]
        while token < V and logits[token] <= top:  # as a branch, which is nearly always foreseen
            token += 1
    return best
