"""A Numba type for 16 floats in registers, since the compiler does not keep a block of sums there by itself.

An index counts the elements of a contiguous array, whatever its shape. An int16 array holds bfloat16.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from squall.runtime.winograd import LANES

FLOATS, WORDS, HALVES = (ir.VectorType(each, LANES) for each in (ir.FloatType(), ir.IntType(32), ir.IntType(16)))
intrinsic: Any = extending.intrinsic  # its annotations forget that callers leave out the first argument


class Vector(types.Type):
    pass


vector = Vector("float32x16")
register_model(Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))


def lowered(emit: Callable[..., Any]) -> Callable[..., Any]:
    """`emit(builder, *arguments)` as Numba calls it. An array arrives as the pointer to its first element."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = (
            context.make_array(kind)(context, builder, arg).data if isinstance(kind, types.Array) else arg
            for kind, arg in zip(signature.args, args, strict=True)
        )
        return emit(builder, *values)

    return lower


def call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def pointer(builder: Any, array: Any, index: Any, kind: Any) -> Any:
    return builder.bitcast(builder.gep(array, [index]), kind.as_pointer())


def repeated(builder: Any, number: Any) -> Any:
    first = builder.insert_element(ir.VectorType(number.type, LANES)(ir.Undefined), number, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, WORDS(None))


def words(number: int) -> Any:
    return WORDS([number] * LANES)


@intrinsic
def full(typing: Any, number: Any) -> Any:
    return vector(types.float32), lowered(repeated)


@intrinsic
def per_word(typing: Any, array: Any) -> Any:
    """How many of the array's numbers fit into 32 bits, as a constant."""
    return types.intp(array), lambda context, *_: context.get_constant(types.intp, 32 // array.dtype.bitwidth)


@intrinsic
def load(typing: Any, array: Any, index: Any) -> Any:
    """The 16 numbers from `index` on."""
    kind = HALVES if array.dtype == types.int16 else FLOATS

    def emit(builder: Any, start: Any, index: Any) -> Any:
        found = builder.load(pointer(builder, start, index, kind), align=2)
        return found if kind is FLOATS else builder.bitcast(builder.shl(builder.zext(found, WORDS), words(16)), FLOATS)

    return vector(array, types.intp), lowered(emit)


@intrinsic
def gather(typing: Any, array: Any, index: Any, stride: Any) -> Any:
    """16 floats that lie `stride` apart."""

    def emit(builder: Any, start: Any, index: Any, stride: Any) -> Any:
        found = FLOATS(ir.Undefined)
        for lane in map(index.type, range(LANES)):
            number = builder.load(builder.gep(start, [builder.add(index, builder.mul(lane, stride))]))
            found = builder.insert_element(found, number, lane)
        return found

    return vector(array, types.intp, types.intp), lowered(emit)


@intrinsic
def store(typing: Any, array: Any, index: Any, value: Any) -> Any:
    def emit(builder: Any, start: Any, index: Any, value: Any) -> None:
        if array.dtype == types.int16:
            value = call(builder, "llvm.x86.avx512bf16.cvtneps2bf16.512", HALVES, value)
        builder.store(value, pointer(builder, start, index, value.type), align=2)

    return types.void(array, types.intp, vector), lowered(emit)


@intrinsic
def prefetch(typing: Any, array: Any, index: Any) -> Any:
    """Start to read a cache line. The index may lie beyond the array."""

    def emit(builder: Any, start: Any, index: Any) -> None:
        read, keep, data = map(ir.IntType(32), (0, 2, 1))
        call(
            builder, "llvm.prefetch.p0", ir.VoidType(), pointer(builder, start, index, ir.IntType(8)), read, keep, data
        )

    return types.void(array, types.intp), lowered(emit)


@intrinsic
def gated(typing: Any, value: Any, gate: Any) -> Any:
    """`value`, but zero where `gate` is not above zero."""

    def emit(builder: Any, value: Any, gate: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<=", gate, FLOATS(None)), FLOATS(None), value)

    return vector(vector, vector), lowered(emit)


@intrinsic
def paired(typing: Any, low: Any, high: Any) -> Any:
    """Two vectors, rounded to bfloat16, in the halves of one vector's words."""

    def emit(builder: Any, *halves: Any) -> Any:
        low, high = (builder.add(builder.bitcast(half, WORDS), words(0x8000)) for half in halves)
        return builder.bitcast(builder.or_(builder.lshr(low, words(16)), builder.and_(high, words(-0x10000))), FLOATS)

    return vector(vector, vector), lowered(emit)


@intrinsic
def add_product(typing: Any, total: Any, weights: Any, array: Any, index: Any) -> Any:
    """`total + weights * array[index]`. For bfloat16 the weights are `paired`, and the next number is taken too."""

    def emit(builder: Any, total: Any, weights: Any, start: Any, index: Any) -> Any:
        word = repeated(builder, builder.load(pointer(builder, start, index, ir.FloatType())))
        if array.dtype == types.float32:
            return call(builder, "llvm.fmuladd.v16f32", FLOATS, weights, word, total)
        pairs = (builder.bitcast(each, WORDS) for each in (weights, word))
        return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, total, *pairs)

    return vector(vector, vector, array, types.intp), lowered(emit)


for symbol, instruction in {operator.add: "fadd", operator.sub: "fsub", operator.mul: "fmul"}.items():
    type_callable(symbol)(lambda context: lambda left, right: vector if left == right == vector else None)
    lower_builtin(symbol, Vector, Vector)(lowered(getattr(ir.IRBuilder, instruction)))
