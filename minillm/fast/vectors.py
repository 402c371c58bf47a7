"""Teaches numba one new type: a vector of LANES floats, which LLVM maps onto whatever registers the processor has.

Vectors have + - * /. A *tile* is a pointer to vectors, so `tile[row]` is one vector. Adding an integer to a pointer
moves it, as in C. Each primitive below writes a few LLVM instructions with the builder `b`.
"""

import operator
from functools import partial
from inspect import Parameter, Signature
from typing import Any

from llvmlite import binding, ir
from numba import config, float32, int64, types, void
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

# A product keeps ROWS vectors of sums in registers: 16 of AVX-512's 32, 12 of AVX2's 16, or 24 of NEON's 32.
_CHOSEN = config.CPU_FEATURES  # type: ignore[attr-defined]
FEATURES = (binding.get_host_cpu_features().flatten() if _CHOSEN is None else _CHOSEN).split(",")
LANES, ROWS = (32, 8) if "+avx512f" in FEATURES else (16, 6)

F32, I32, I64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
VECTOR, INTEGERS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)
TILE, POOL = VECTOR.as_pointer(), ir.FunctionType(I32, [I64] * 5).as_pointer()  # the second, to torch's parallel_for
EXP2 = (0.0013264727, 0.0096715129, 0.055507337, 0.24022242, 0.69314698, 1.0)  # a minimax fit on [-0.5, 0.5]


class Vector(types.Type):
    """The type as numba's type inference sees it."""


register_model(Vector)(lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, VECTOR))
vector = Vector("vector")
tile, floats = types.CPointer(vector), types.CPointer(float32)


def primitive(signature: Any, emit: Any, name: Any = None) -> Any:
    """Lets compiled code call what this returns, or use the operator `name`, with this signature."""

    def typer(context: Any) -> Any:
        def fit(*given: Any) -> Any:
            return context.resolve_overload(name or emit, [signature], given, {})

        places = range(len(signature.args))  # numba counts the parameters
        vars(fit)["__signature__"] = Signature([Parameter(f"x{n}", Parameter.POSITIONAL_OR_KEYWORD) for n in places])
        return fit

    type_callable(name or emit)(typer)
    lower_builtin(name or emit, *signature.args)(lambda context, b, signature, values: emit(b, *values))
    return emit


def intrinsic(b: ir.IRBuilder, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(b.module, signature, f"llvm.{name}.v{LANES}f32")
    return b.call(function, arguments, fastmath=["reassoc"] if result is F32 else [])


for name, instruction in [("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv")]:
    primitive(vector(vector, vector), getattr(ir.IRBuilder, instruction), getattr(operator, name))
for pointer in (tile, floats):
    primitive(pointer(pointer, int64), lambda b, start, steps: b.gep(start, [steps]), operator.add)

floats_at = primitive(floats(int64), lambda b, address: b.inttoptr(address, F32.as_pointer()))
integers_at = primitive(types.CPointer(int64)(int64), lambda b, address: b.inttoptr(address, I64.as_pointer()))
tile_at = primitive(tile(int64), lambda b, address: b.inttoptr(address, TILE))
floats_of = primitive(floats(tile), lambda b, start: b.bitcast(start, F32.as_pointer()))
call_at = primitive(types.int32(*[int64] * 6), lambda b, address, *given: b.call(b.inttoptr(address, POOL), given))
# ROWS vectors on the stack. LLVM unrolls the loops over them, and then keeps them in registers.
registers = primitive(tile(), lambda b: b.bitcast(cgutils.alloca_once(b, ir.ArrayType(VECTOR, ROWS)), TILE))
# LANES floats anywhere. The rows of a tile, by contrast, lie at multiples of their size.
read = primitive(vector(floats), lambda b, start: b.load(b.bitcast(start, TILE), align=4))
write = primitive(void(floats, vector), lambda b, start, x: b.store(x, b.bitcast(start, TILE), align=4) and None)
maximum = primitive(vector(vector, vector), lambda b, x, y: b.select(b.fcmp_ordered(">", x, y), x, y))
multiply_add = primitive(vector(vector, vector, vector), lambda b, *xyz: intrinsic(b, "fmuladd", VECTOR, *xyz))
# Across the lanes.
sum_of = primitive(float32(vector), lambda b, x: intrinsic(b, "vector.reduce.fadd", F32, F32(0), x))
most_of = primitive(float32(vector), lambda b, x: intrinsic(b, "vector.reduce.fmax", F32, x))


@partial(primitive, int64(int64))
def opaque(b: ir.IRBuilder, number: Any) -> Any:
    """The same number. LLVM would work out each row's address from the last, and every product would wait for that."""
    call = b.asm(ir.FunctionType(number.type, [number.type]), "", "=r,0", [number], side_effect=False)
    call.attributes.update(["readnone", "nounwind"])
    return call


@partial(primitive, vector(float32))
def splat(b: ir.IRBuilder, number: Any) -> Any:
    """The same number in every lane."""
    empty = ir.Constant(ir.VectorType(number.type, LANES), None)
    return b.shuffle_vector(b.insert_element(empty, number, I32(0)), empty, INTEGERS(None))


@partial(primitive, vector(int64, vector, vector))
def split_at(b: ir.IRBuilder, lane: Any, below: Any, rest: Any) -> Any:
    """The lanes of `below` up to but not including `lane`, then those of `rest`."""
    return b.select(b.icmp_signed("<", INTEGERS(list(range(LANES))), splat(b, b.trunc(lane, I32))), below, rest)


@partial(primitive, vector(vector))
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


@partial(primitive, void(floats, int64, floats, int64))
def transpose_8x8(b: ir.IRBuilder, target: Any, target_stride: Any, source: Any, source_stride: Any) -> None:
    """Swap the off-diagonal blocks of size 4, then those of size 2, then those of size 1."""

    def row(start: Any, stride: Any, i: int) -> Any:
        return b.bitcast(b.gep(start, [b.mul(stride, I64(i))]), ir.VectorType(F32, 8).as_pointer())

    rows, lanes = [b.load(row(source, source_stride, i), align=4) for i in range(8)], ir.VectorType(I32, 8)
    for size in (4, 2, 1):
        upper = [lane + 8 - size if lane & size else lane for lane in range(8)]
        for i in (i for i in range(8) if not i & size):
            picks = upper, [lane + size for lane in upper]
            rows[i], rows[i + size] = [b.shuffle_vector(rows[i], rows[i + size], lanes(pick)) for pick in picks]
    for i in range(8):
        b.store(rows[i], row(target, target_stride, i), align=4)
