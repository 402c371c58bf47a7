"""Teaches numba one new type: a vector of LANES floats, which LLVM maps onto whatever registers the processor has.

Vectors have + - * /. A *tile* is a pointer to vectors, so `tile[row]` is one vector. Adding an integer to a pointer
moves it, as in C. Each primitive below writes a few LLVM instructions with the builder `b`.
"""

import operator
from collections.abc import Callable
from inspect import Parameter, Signature
from typing import Any

from llvmlite import binding, ir
from numba import config, float32, int64, types, void
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

# A product keeps ROWS vectors of sums in registers: 16 of AVX-512's 32, 8 of AVX2's 16, or 16 of NEON's 32.
_CHOSEN = config.CPU_FEATURES  # type: ignore[attr-defined]
FEATURES = (binding.get_host_cpu_features().flatten() if _CHOSEN is None else _CHOSEN).split(",")
LANES, ROWS = (32, 8) if "+avx512f" in FEATURES else (16, 4)

F32, I32 = ir.FloatType(), ir.IntType(32)
VECTOR, INTEGERS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)

EXP2 = (0.0013264727, 0.0096715129, 0.055507337, 0.24022242, 0.69314698, 1.0)  # a minimax fit on [-0.5, 0.5]


class Vector(types.Type):
    """The type as numba's type inference sees it."""


register_model(Vector)(lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, VECTOR))
vector = Vector("vector")
tile, floats = types.CPointer(vector), types.CPointer(float32)


def _typer(context: Any, key: Any, signature: Any) -> Callable:
    """Tells type inference whether a call's arguments fit the signature. numba counts the typer's parameters."""

    def typer(*given: Any) -> Any:
        return context.resolve_overload(key, [signature], given, {})

    parameters = [Parameter(f"x{place}", Parameter.POSITIONAL_OR_KEYWORD) for place in range(len(signature.args))]
    vars(typer)["__signature__"] = Signature(parameters)
    return typer


def primitive(signature: Any, name: Any = None) -> Callable[[Any], Any]:
    """Let compiled code call the decorated function, or use the operator `name`, with this signature."""

    def define(emit: Any) -> Any:
        key = name or emit
        type_callable(key)(lambda context: _typer(context, key, signature))
        lower_builtin(key, *signature.args)(lambda context, b, signature, values: emit(b, *values))
        return emit

    return define


for name, instruction in [("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv")]:
    primitive(vector(vector, vector), getattr(operator, name))(getattr(ir.IRBuilder, instruction))
for pointer in (tile, floats):
    primitive(pointer(pointer, int64), operator.add)(lambda b, start, steps: b.gep(start, [steps]))


@primitive(floats(int64))
def floats_at(b: ir.IRBuilder, address: Any) -> Any:
    return b.inttoptr(address, F32.as_pointer())


@primitive(tile(int64))
def tile_at(b: ir.IRBuilder, address: Any) -> Any:
    return b.inttoptr(address, VECTOR.as_pointer())


@primitive(floats(tile))
def floats_of(b: ir.IRBuilder, start: Any) -> Any:
    return b.bitcast(start, F32.as_pointer())


@primitive(tile())
def registers(b: ir.IRBuilder) -> Any:
    """ROWS vectors on the stack. LLVM unrolls the loops over them, and then keeps them in registers."""
    return b.bitcast(cgutils.alloca_once(b, ir.ArrayType(VECTOR, ROWS)), VECTOR.as_pointer())


@primitive(vector(float32))
def splat(b: ir.IRBuilder, number: Any) -> Any:
    """The same number in every lane."""
    empty = ir.Constant(ir.VectorType(number.type, LANES), None)
    return b.shuffle_vector(b.insert_element(empty, number, I32(0)), empty, INTEGERS(None))


@primitive(vector(floats))
def read(b: ir.IRBuilder, start: Any) -> Any:
    """LANES floats from anywhere. The rows of a tile, by contrast, lie at multiples of their size."""
    return b.load(b.bitcast(start, VECTOR.as_pointer()), align=4)


@primitive(void(floats, vector))
def write(b: ir.IRBuilder, start: Any, x: Any) -> None:
    b.store(x, b.bitcast(start, VECTOR.as_pointer()), align=4)


@primitive(float32(vector))
def sum_of_lanes(b: ir.IRBuilder, x: Any) -> Any:
    function_type = ir.FunctionType(F32, [F32, VECTOR])
    reduce = cgutils.get_or_insert_function(b.module, function_type, f"llvm.vector.reduce.fadd.v{LANES}f32")
    return b.call(reduce, [F32(-0.0), x], fastmath=["reassoc"])


@primitive(vector(vector, vector, vector))
def multiply_add(b: ir.IRBuilder, x: Any, y: Any, z: Any) -> Any:
    function_type = ir.FunctionType(VECTOR, [VECTOR] * 3)
    return b.call(cgutils.get_or_insert_function(b.module, function_type, f"llvm.fmuladd.v{LANES}f32"), [x, y, z])


@primitive(vector(vector, vector))
def maximum(b: ir.IRBuilder, x: Any, y: Any) -> Any:
    return b.select(b.fcmp_ordered(">", x, y), x, y)


@primitive(vector(int64, vector, vector))
def split_at(b: ir.IRBuilder, lane: Any, below: Any, rest: Any) -> Any:
    """The lanes of `below` up to but not including `lane`, then those of `rest`."""
    return b.select(b.icmp_signed("<", INTEGERS(list(range(LANES))), splat(b, b.trunc(lane, I32))), below, rest)


@primitive(vector(vector))
def exp2(b: ir.IRBuilder, x: Any) -> Any:
    """2**x for x <= 0, as 2**round(x) times a polynomial in what is left. It keeps NaN, and is 0 below 2**-64."""
    shift = VECTOR([1.5 * 2**23 + 127] * LANES)  # adding this leaves round(x) + 127 in the low bits
    shifted = b.fadd(x, shift)
    power = b.bitcast(b.shl(b.bitcast(shifted, INTEGERS), INTEGERS([23] * LANES)), VECTOR)
    rest = b.fsub(x, b.fsub(shifted, shift))
    polynomial, *coefficients = (VECTOR([c] * LANES) for c in EXP2)
    for coefficient in coefficients:
        polynomial = multiply_add(b, polynomial, rest, coefficient)
    return b.select(b.fcmp_ordered("<", x, VECTOR([-64.0] * LANES)), VECTOR(None), b.fmul(polynomial, power))


@primitive(void(floats, int64, floats, int64))
def transpose_8x8(b: ir.IRBuilder, target: Any, target_stride: Any, source: Any, source_stride: Any) -> None:
    """Swap the off-diagonal blocks of size 4, then those of size 2, then those of size 1."""
    row_type = ir.VectorType(F32, 8)

    def row(start: Any, stride: Any, i: int) -> Any:
        return b.bitcast(b.gep(start, [b.mul(stride, stride.type(i))]), row_type.as_pointer())

    def pick(x: Any, y: Any, lanes: list[int]) -> Any:
        return b.shuffle_vector(x, y, ir.VectorType(I32, 8)(lanes))

    rows = [b.load(row(source, source_stride, i), align=4) for i in range(8)]
    for size in (4, 2, 1):
        upper = [lane + 8 - size if lane & size else lane for lane in range(8)]
        for i in (i for i in range(8) if not i & size):
            pair = rows[i], rows[i + size]
            rows[i], rows[i + size] = pick(*pair, upper), pick(*pair, [lane + size for lane in upper])
    for i in range(8):
        b.store(rows[i], row(target, target_stride, i), align=4)
