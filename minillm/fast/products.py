"""The two things done to whole tiles: transposing and multiplying. A matrix is (pointer, row stride)."""

import zlib
from pathlib import Path
from typing import Any

from numba import cfunc, int64, types, void
from numba.extending import register_jitable

from .vectors import LANES, ROWS, floats_of, multiply_add, opaque, registers, splat, split_at, transpose_8x8

type Tile = Any  # a pointer to vectors
type Floats = Any  # a pointer to floats
type Job = Any  # a pointer to integers, the second of which is the number of workers
Matrix = tuple[Floats, int]

OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False}  # no exceptions and no allocation
compiled = register_jitable(no_cfunc_wrapper=True, **OPTIONS)


def entry_point(function: Any) -> Any:
    """Compiles `function(begin, end, job)`, for torch's threads to call."""
    # numba's disk cache watches only this file, but its key includes the values that a function closes over.
    version = zlib.crc32(b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py"))))

    def worker(begin: int, end: int, job: Job) -> None:
        _ = version
        function(begin, end, job)

    worker.__qualname__ = function.__name__  # it names the cache's file
    signature = void(int64, int64, types.CPointer(int64))
    try:
        return cfunc(signature, cache=True, **OPTIONS)(worker)
    except RuntimeError, OSError:  # neither the package nor the user's cache folder can be written
        return cfunc(signature, **OPTIONS)(worker)


@compiled
def share(tasks: int, begin: int, end: int, job: Job) -> range:
    """The tasks of the workers from `begin` up to `end`."""
    return range(tasks * begin // job[1], tasks * end // job[1])


@compiled
def transpose(to: Matrix, matrix: Matrix, rows: int, columns: int) -> None:
    (target, down), (source, along) = to, matrix
    if rows < 8 or columns < 8:
        for i in range(rows):
            for j in range(columns):
                target[j * down + i] = source[i * along + j]
        return
    for row in range(0, rows, 8):
        for column in range(0, columns, 8):
            i, j = min(row, rows - 8), min(column, columns - 8)  # the last blocks overlap their neighbours
            transpose_8x8(target + (j * down + i), down, source + (i * along + j), along)


@compiled
def load(tile: Tile, matrix: Matrix, first: int, count: int, D: int) -> None:
    """Give each of `count` rows of the matrix, from row `first`, a lane of the tile. Spare lanes are zero."""
    for d in range(D if count < LANES else 0):
        tile[d] = splat(0)
    transpose((floats_of(tile), LANES), (matrix[0] + first * matrix[1], matrix[1]), count, D)


@compiled
def store(tile: Tile, matrix: Matrix, first: int, count: int, D: int) -> None:
    """The reverse of `load`."""
    transpose((matrix[0] + first * matrix[1], matrix[1]), (floats_of(tile), LANES), D, count)


def strip(height: int) -> Any:
    """`multiply` for a fixed number of rows, whose sums stay in registers. Nearly all the time is spent here."""
    ways = min(4, ROWS // height)  # sums for each row: with few rows, a product would wait for the one before

    def multiply_strip(out: Tile, add: bool, a: Floats, down: int, along: int, b: Tile, steps: int, seen: int) -> None:
        sums, everyone = registers(), max(0, min(steps, seen + 1)) // ways * ways
        for place in range(ways * height):
            sums[place] = splat(0)
        for first in range(0, everyone, ways):
            for place in range(ways * height):
                row, step = a + opaque(place % height * down), first + place // height
                sums[place] = multiply_add(splat(row[step * along]), b[step], sums[place])
        for place in range(height, ways * height):
            sums[place % height] = sums[place % height] + sums[place]
        for step in range(everyone, steps):  # a weight of zero would not hide the future: 0 * inf is NaN
            for place in range(height):
                more = multiply_add(splat((a + opaque(place * down))[step * along]), b[step], sums[place])
                sums[place] = split_at(step - seen, sums[place], more)
        for place in range(height):
            out[place] = out[place] + sums[place] if add else sums[place]

    multiply_strip.__qualname__ = f"strip_{height}"  # cached code finds it by name
    return compiled(multiply_strip)


tall, short, double, single = strip(ROWS), strip(4), strip(2), strip(1)


@compiled
def multiply(out: Tile, add: bool, a: Floats, down: int, along: int, b: Tile, rows: int, steps: int, seen: int) -> None:
    """Sets out[row] to, or adds, the sum of a[row * down + step * along] * b[step]. Lane i ends at step i + seen."""
    rest = rows % ROWS
    for row in range(0, rows - rest, ROWS):
        tall(out + row, add, a + row * down, down, along, b, steps, seen)
    if rest >= 4:
        short(out + (rows - rest), add, a + (rows - rest) * down, down, along, b, steps, seen)
    if rest % 4 >= 2:
        double(out + (rows - rest % 4), add, a + (rows - rest % 4) * down, down, along, b, steps, seen)
    if rest % 2:
        single(out + (rows - 1), add, a + (rows - 1) * down, down, along, b, steps, seen)
