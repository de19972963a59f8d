"""Vectors of int32 keys, which rank as the distances that they are made from do."""

from typing import Any

from llvmlite import ir
from numba import types

from pointgraph.kernels.cpu.runtime.simd import Vector, primitive


@primitive
def float_bits(distances: Any) -> Any:
    """The bits of `distances` in float32. Rounding never swaps two, and the bits of positive floats rank alike."""
    result = Vector(types.int32, distances.size)

    def emit(context: Any, builder: Any, value: Any) -> Any:
        narrow = builder.fptrunc(value, ir.VectorType(ir.FloatType(), value.type.count))
        return builder.bitcast(narrow, context.get_value_type(result))

    return result, emit


@primitive
def below(left: Any, right: Any) -> Any:
    """`left < right`, for integers."""
    return Vector(types.boolean, left.size), lambda context, builder, a, b: builder.icmp_signed("<", a, b)


@primitive
def plus(left: Any, right: Any) -> Any:
    """`left + right`, for integers."""
    return left, lambda context, builder, a, b: builder.add(a, b)
