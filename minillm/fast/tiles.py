"""Causal attention on one head, forward and backward, a tile at a time.

A tile holds LANES positions, transposed: row d is feature d of all of them. Each lane works on its own position, so the
softmax needs no sum across lanes, and every matrix product is a sum of numbers times vectors.

There are T queries and S keys of D features. Query i sees the keys up to i + S - T.
"""

import math

from .products import Floats, Matrix, Tile, compiled, load, multiply, store
from .vectors import LANES, ROWS, exp2, floats_of, maximum, splat, split_at, write

KEYS = 16 * ROWS  # scored at a time, so that the scores stay in the fastest cache
QUERIES = 3 * LANES  # likewise, in the backward pass
LOWEST = -3.4028234e38  # finite, so that a score of -inf minus the running maximum is not NaN
LOG2_E = math.log2(math.e)


@compiled
def forward(
    q: Matrix, k: Matrix, v: Matrix, out: Matrix, softmax: Floats, scratch: Tile, i: int, T: int, S: int, D: int
) -> None:
    """Lanes are the queries from i on. They meet KEYS keys at a time, and rescale their sums when the maximum rises."""
    q_tile, out_tile, scores = scratch, scratch + D, scratch + 2 * D
    scale = splat(LOG2_E / math.sqrt(D))
    queries, past = min(LANES, T - i), i + S - T
    load(q_tile, q, i, queries, D)
    top, total = splat(LOWEST), splat(0)
    for j in range(0, past + queries, KEYS):
        keys, seen = min(KEYS, past + queries - j), past - j
        multiply(scores, False, k[0] + j * k[1], k[1], 1, q_tile, keys, D, D)
        for key in range(max(0, seen + 1), keys):
            scores[key] = split_at(key - seen, splat(-math.inf), scores[key])
        old_top, subtotal = top, splat(0)
        for key in range(keys):
            top = maximum(scores[key], top)  # passes over a NaN, which exp2 then keeps
        for key in range(keys):
            scores[key] = exp2((scores[key] - top) * scale)
            subtotal = subtotal + scores[key]
        shrink = exp2((old_top - top) * scale)
        total = total * shrink + subtotal
        for d in range(D if j else 0):
            out_tile[d] = out_tile[d] * shrink
        multiply(out_tile, j > 0, v[0] + j * v[1], 1, v[1], scores, D, keys, seen)
    share = splat(1) / total
    for d in range(D):
        out_tile[d] = out_tile[d] * share
    store(out_tile, out, i, queries, D)
    write(softmax, top)  # these two are enough to get any weight back from its score
    write(softmax + LANES, share)


@compiled
def backward(
    q: Matrix, k: Matrix, v: Matrix, out: Matrix, d_out: Matrix, d_q: Matrix, d_k: Matrix, d_v: Matrix,
    softmax: Floats, scratch: Tile, T: int, S: int, D: int, key_tiles: range,
) -> None:  # fmt: skip
    """Lanes are keys. The weights are computed again, which is cheaper than keeping T * S of them."""
    k_tile, v_tile, d_k_tile, d_v_tile = scratch, scratch + D, scratch + 2 * D, scratch + 3 * D
    weights, d_scores = scratch + 4 * D, scratch + (4 * D + QUERIES)
    sums = d_scores + QUERIES  # for each tile of queries, D rows of d_q and then one of d_out . out
    scale, d_scale = splat(LOG2_E / math.sqrt(D)), splat(1 / math.sqrt(D))

    for i in range(0, T, LANES):
        load(k_tile, out, i, min(LANES, T - i), D)
        load(v_tile, d_out, i, min(LANES, T - i), D)
        dot = splat(0)
        for d in range(D):
            dot, sums[i // LANES * (D + 1) + d] = dot + k_tile[d] * v_tile[d], splat(0)
        sums[i // LANES * (D + 1) + D] = dot

    for j in key_tiles:
        keys, first = min(LANES, S - j), max(0, j + T - S) // LANES * LANES
        load(k_tile, k, j, keys, D)
        load(v_tile, v, j, keys, D)
        for i in range(first, T, QUERIES):
            queries, seen = min(QUERIES, T - i), i + S - T - j
            q_rows, d_out_rows = q[0] + i * q[1], d_out[0] + i * d_out[1]
            multiply(weights, False, q_rows, q[1], 1, k_tile, queries, D, D)
            multiply(d_scores, False, d_out_rows, d_out[1], 1, v_tile, queries, D, D)
            for row in range(queries):
                n, lane = (i + row) // LANES, row % LANES
                top, dot = softmax + (2 * LANES * n + lane), floats_of(sums + (n * (D + 1) + D))[lane]
                weight = exp2((weights[row] - splat(top[0])) * scale) * splat(top[LANES])
                weights[row], d_scores[row] = weight, weight * (d_scores[row] - splat(dot)) * d_scale
            for row in range(min(queries, LANES - 1 - seen)):
                weights[row] = split_at(row + seen + 1, weights[row], splat(0))
                d_scores[row] = split_at(row + seen + 1, d_scores[row], splat(0))
            multiply(d_v_tile, i > first, d_out_rows, 1, d_out[1], weights, D, queries, queries)
            multiply(d_k_tile, i > first, q_rows, 1, q[1], d_scores, D, queries, queries)
            for row in range(0, queries, LANES):  # d_q sums over keys: make lanes queries
                load(weights, (floats_of(d_scores), LANES), row, min(LANES, queries - row), LANES)
                d_q_tile = sums + (i + row) // LANES * (D + 1)
                multiply(d_q_tile, True, k[0] + j * k[1], 1, k[1], weights, D, keys, seen + row)
        store(d_k_tile, d_k, j, keys, D)
        store(d_v_tile, d_v, j, keys, D)

    for i in range(0, T, LANES):
        store(sums + i // LANES * (D + 1), d_q, i, min(LANES, T - i), D)


def scratch_for(T: int, D: int) -> int:
    """In vectors, for either pass."""
    return 4 * D + max(KEYS, 2 * QUERIES) + (T // LANES + 1) * (D + 1)
