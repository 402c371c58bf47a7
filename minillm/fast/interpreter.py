"""Carries out a tape's steps in one compiled call. A step and the call are each an array of integers."""

from numba import float32

from .products import Job, compiled, entry_point, load, share
from .rows import attend_once, best_of, normalise, project, remember
from .tape import ADD, ATTEND, BY_ID, BY_POSITION, LINEAR, NORM, RELU, TURN
from .tiles import KEYS, forward
from .vectors import LANES, call_at, floats_at, floats_of, integers_at, tile_at

# A step. OPERANDS are the addresses of its inputs, its constants, and the tiles that it keeps, if it does.
KIND, WORKERS, CALL, HEADS, LAST_ONLY, OUT, WIDTH, INPUT_WIDTH, OPERANDS, STEP_SIZE = *range(9), 12
# A call, whose KIND is WHOLE. It is for positions from START on, and remembers them if its caches have any TILES.
BATCH, LENGTH, START, IDS, IDS_STRIDE, TILES, WRITES, PACKS, SCRATCH, EACH, STEPS, COUNT, POOL, SELF = range(2, 16)
WHOLE, WORTH_A_THREAD = -1, 300_000  # multiplications, roughly


@compiled
def rows_of(step: Job, call: Job) -> tuple[int, int, int]:
    """The first, the distance between two, and their number."""
    return (call[LENGTH] - 1, call[LENGTH], call[BATCH]) if step[LAST_ONLY] else (0, 1, call[BATCH] * call[LENGTH])


@compiled
def linear(begin: int, end: int, step: Job, call: Job) -> None:
    (first, apart, rows), M, N = rows_of(step, call), step[INPUT_WIDTH], step[WIDTH]
    x, scratch = (floats_at(step[OPERANDS]) + first * M, apart * M), tile_at(call[SCRATCH]) + begin * call[EACH]
    for tile in share((N + LANES - 1) // LANES, begin, end, step):
        n, weights = tile * LANES, tile_at(step[OPERANDS + 3]) + tile * M if step[OPERANDS + 3] else scratch + KEYS
        if call[PACKS] or not step[OPERANDS + 3]:
            load(weights, (floats_at(step[OPERANDS + 1]), M), n, min(LANES, N - n), M)
        out, bias = (floats_at(step[OUT]) + (first * N + n), apart * N), floats_at(step[OPERANDS + 2]) + n
        project(out, x, weights, bias, rows, M, min(LANES, N - n), scratch)


@compiled
def attend(begin: int, end: int, step: Job, call: Job) -> None:
    """Several queries at once are a text's first."""
    T, D, scratch = call[LENGTH], step[WIDTH] // step[HEADS], tile_at(call[SCRATCH]) + begin * call[EACH]
    for head in share(call[BATCH] * step[HEADS], begin, end, step):
        at, E = head // step[HEADS] * T * step[WIDTH] + head % step[HEADS] * D, step[WIDTH]
        out, q = floats_at(step[OUT]) + at, floats_at(step[OPERANDS]) + at
        k, v = floats_at(step[OPERANDS + 1]) + at, floats_at(step[OPERANDS + 2]) + at
        cache = tile_at(step[OPERANDS + 3]) + head * call[TILES] * 2 * D
        for t in range(T if call[TILES] else 0):
            remember(cache, k + t * E, v + t * E, call[START] + t, D)
        if call[START]:
            attend_once(out, q, cache, call[START] + 1, D, scratch)
        for i in range(0, 0 if call[START] else T, LANES):
            forward((q, E), (k, E), (v, E), (out, E), floats_of(scratch), scratch, i, T, T, D)


@compiled
def by_row(step: Job, call: Job, row: int) -> None:
    kind, E, T = step[KIND], step[WIDTH], call[LENGTH]
    out, x, y = floats_at(step[OUT]) + row * E, floats_at(step[OPERANDS]), floats_at(step[OPERANDS + 1])
    place = integers_at(call[IDS])[row // T * call[IDS_STRIDE] + row % T] if kind == BY_ID else row
    x = x + (call[START] + row % T if kind == BY_POSITION else place) * E
    if kind == NORM:
        normalise(out, x, y, floats_at(step[OPERANDS + 2]), floats_at(step[OPERANDS + 3])[0], E)
    elif kind == TURN:
        D = E // step[HEADS]
        for start in range(0, E, D):
            for d in range(0, D, 2):
                a, b, cos, sin = x[start + d], x[start + d + 1], y[row * D + d], y[row * D + d + 1]
                out[start + d], out[start + d + 1] = a * cos - b * sin, a * sin + b * cos
    else:
        for i in range(E):
            out[i] = x[i] + y[row * E + i] if kind == ADD else float32(0) if kind == RELU and x[i] < 0 else x[i]


@compiled
def carry_out(begin: int, end: int, step: Job) -> None:
    call = integers_at(step[CALL])
    if step[KIND] == LINEAR:
        linear(begin, end, step, call)
    elif step[KIND] == ATTEND:
        attend(begin, end, step, call)
    else:
        first, apart, rows = rows_of(step, call)
        for row in share(rows, begin, end, step):
            by_row(step, call, first + row * apart)


@compiled
def run_steps(call: Job) -> None:
    """The larger ones go to torch's threads."""
    for address in range(call[STEPS], call[STEPS] + 8 * STEP_SIZE * call[COUNT], 8 * STEP_SIZE):
        step = integers_at(address)
        rows, E = rows_of(step, call)[2], step[WIDTH]
        work = (rows + 4) * E * step[INPUT_WIDTH] if step[KIND] == LINEAR else rows * E * 8
        work = rows * E * (100 + 4 * call[START] + call[LENGTH]) if step[KIND] == ATTEND else work
        step[WORKERS] = call[WORKERS] if work > WORTH_A_THREAD else 1
        if step[WORKERS] == 1 or call_at(call[POOL], 0, step[WORKERS], 1, call[SELF], address):
            carry_out(0, step[WORKERS], step)
    call[PACKS] = 0


@compiled
def interpret(begin: int, end: int, job: Job) -> None:
    """A whole call, which goes on from its own best tokens if it WRITES any; or one thread's share of a step."""
    if job[KIND] != WHOLE:
        return carry_out(begin, end, job)
    head = integers_at(job[STEPS] + 8 * STEP_SIZE * (job[COUNT] - 1))
    for _ in range(max(1, job[WRITES])):
        run_steps(job)
        T, V = job[LENGTH], head[WIDTH]
        for row in range(job[BATCH] if job[WRITES] else 0):
            integers_at(job[IDS])[row * job[IDS_STRIDE] + T] = best_of(floats_at(head[OUT]) + (row * T + T - 1) * V, V)
        job[LENGTH], job[START], job[IDS] = 1, job[START] + T, job[IDS] + 8 * T


interpreter = entry_point(interpret)  # compiled now, or loaded from numba's cache
