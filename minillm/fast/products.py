"""The two things done to whole tiles: transposing and multiplying. A matrix is (pointer, row stride)."""

from typing import Any, TypeAlias

from numba.extending import register_jitable

from .vectors import LANES, ROWS, floats_of, multiply_add, registers, splat, split_at, transpose_8x8

Tile: TypeAlias = Any  # a pointer to vectors
Floats: TypeAlias = Any  # a pointer to floats
Matrix = tuple[Floats, int]

OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False}  # no exceptions and no allocation
compiled = register_jitable(no_cfunc_wrapper=True, **OPTIONS)


@compiled
def transpose(to: Matrix, matrix: Matrix, rows: int, columns: int) -> None:
    (target, target_stride), (source, source_stride) = to, matrix
    if rows < 8 or columns < 8:
        for i in range(rows):
            for j in range(columns):
                target[j * target_stride + i] = source[i * source_stride + j]
        return
    for row in range(0, rows, 8):
        for column in range(0, columns, 8):
            i, j = min(row, rows - 8), min(column, columns - 8)  # the last blocks overlap their neighbours
            corner = source + (i * source_stride + j)
            transpose_8x8(target + (j * target_stride + i), target_stride, corner, source_stride)


@compiled
def load(tile: Tile, matrix: Matrix, first: int, count: int, D: int) -> None:
    """Give each of `count` rows of the matrix, from row `first`, a lane of the tile. Spare lanes are zero."""
    start, stride = matrix
    for d in range(D if count < LANES else 0):
        tile[d] = splat(0)
    transpose((floats_of(tile), LANES), (start + first * stride, stride), count, D)


@compiled
def store(tile: Tile, matrix: Matrix, first: int, count: int, D: int) -> None:
    """The reverse of `load`."""
    start, stride = matrix
    transpose((start + first * stride, stride), (floats_of(tile), LANES), D, count)


def strip(height: int) -> Any:
    """`multiply` for a fixed number of rows, whose sums stay in registers. Nearly all the time is spent here."""

    @compiled
    def multiply_strip(out: Tile, add: bool, a: Floats, down: int, along: int, b: Tile, steps: int, seen: int) -> None:
        sums = registers()
        for row in range(height):
            sums[row] = splat(0)
        everyone = max(0, min(steps, seen + 1))
        for step in range(everyone):
            for row in range(height):
                sums[row] = multiply_add(splat(a[row * down + step * along]), b[step], sums[row])
        for step in range(everyone, steps):  # a weight of zero would not hide the future: 0 * inf is NaN
            for row in range(height):
                more = multiply_add(splat(a[row * down + step * along]), b[step], sums[row])
                sums[row] = split_at(step - seen, sums[row], more)
        for row in range(height):
            out[row] = out[row] + sums[row] if add else sums[row]

    return multiply_strip


tall, short, single = strip(ROWS), strip(ROWS // 2), strip(1)


@compiled
def multiply(out: Tile, add: bool, a: Floats, down: int, along: int, b: Tile, rows: int, steps: int, seen: int) -> None:
    """Set out[row] to, or add to it, the sum of a[row * down + step * along] * b[step] over the steps.

    Lane i leaves out the steps after i + seen.
    """
    row = 0
    while row < rows:
        if row + ROWS <= rows:
            tall(out + row, add, a + row * down, down, along, b, steps, seen)
            row += ROWS
        elif row + ROWS // 2 <= rows:
            short(out + row, add, a + row * down, down, along, b, steps, seen)
            row += ROWS // 2
        else:
            single(out + row, add, a + row * down, down, along, b, steps, seen)
            row += 1
