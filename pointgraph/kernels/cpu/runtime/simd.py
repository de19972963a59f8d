"""Vectors of any fixed length for Numba kernels, with `+ - * /` and comparisons.

They are LLVM vectors, which LLVM cuts into whatever registers the machine has. Lengths must be literals or `Const`s.
"""

import math
import operator
from collections.abc import Callable, Iterable, Iterator
from functools import partial, reduce
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

from pointgraph.kernels.cpu.runtime import target

Lanes: TypeAlias = np.ndarray
"""A vector, in a kernel's annotations: its arithmetic reads like an array's."""

_I32 = ir.IntType(32)
_FUSE = ("contract",)
# For `|r| <= 1 / 2`, `2 ** r` is 1 plus `r` times this polynomial, which is fitted for the least relative error.
_EXP2_SERIES = 0.693147004, 0.240222424, 0.0555073358, 0.00967151299, 0.00132647296
LOG2_E = math.log2(math.e)
"""`e ** x` is `exp2(x * LOG2_E)`. The factor can often join another, and so cost nothing."""


def _padded(size: int) -> int:
    """LLVM shuffles other lengths than powers of two lane by lane. It drops the work on lanes that nothing reads."""
    return 1 << (size - 1).bit_length()


class Vector(types.Type):
    def __init__(self, dtype: Any, size: int) -> None:
        self.dtype, self.size = dtype, size
        super().__init__(f"Vector({dtype}x{size})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(
            manager, vector, ir.VectorType(manager.lookup(vector.dtype).get_value_type(), _padded(vector.size))
        )


def primitive(function: Any, typer: Callable[..., Any] | None = None) -> Any:
    """Teach Numba `function`, which maps argument types to the result's type and `emit(context, builder, *values)`.

    Unlike an `overload`, this emits instructions in place, which keeps compile times short.
    """
    describe = typer or function

    class Template(AbstractTemplate):
        key = function
        prefer_literal = True

        def generic(self, arguments: Any, keywords: Any) -> Any:
            if typer is None or any(isinstance(argument, Vector) for argument in arguments):
                return describe(*arguments)[0](*arguments)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return describe(*signature.args)[1](context, builder, *values)

    infer_global(function, types.Function(Template))
    operands = [(Vector, Vector), (Vector, types.Number), (types.Number, Vector)]
    for pattern in operands if typer else [(types.VarArg(types.Any),)]:
        lower_builtin(function, *pattern)(lower)
    return function


def _constant(like: Any, value: Any) -> Any:
    return ir.Constant(like.type, [value] * like.type.count)


def _shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    """The given lanes of two vectors laid end to end, padded with the second one's first."""
    size = _padded(len(lanes))
    mask = ir.Constant(ir.VectorType(_I32, size), lanes + [first.type.count] * (size - len(lanes)))
    return builder.shuffle_vector(first, second, mask)


def _pick(builder: Any, vector: Any, lanes: Iterable[int]) -> Any:
    """The given lanes of `vector`. Lanes past its end read zero."""
    return _shuffle(builder, vector, _constant(vector, 0), [min(lane, vector.type.count) for lane in lanes])


def _join(builder: Any, first: Any, first_size: int, second: Any, second_size: int) -> Any:
    size = _padded(first_size + second_size)
    first, second = (_pick(builder, value, range(size)) for value in (first, second))
    return _shuffle(builder, first, second, [*range(first_size), *range(size, size + second_size)])


def _as_vector(context: Any, builder: Any, value: Any, given: Any, wanted: Vector) -> Any:
    if isinstance(given, Vector):
        return value
    scalar = context.cast(builder, value, given, wanted.dtype)
    single = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, 1), None), scalar, _I32(0))
    return _pick(builder, single, [0] * wanted.size)


def _multiply_add(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    return builder.fadd(builder.fmul(left, right, flags=_FUSE), addend, flags=_FUSE)


def _larger(builder: Any, first: Any, second: Any) -> Any:
    """`second` where either is NaN."""
    return builder.select(builder.fcmp_ordered(">", first, second), first, second)


def _compute_type(array: Any) -> Any:
    return types.float32 if array.dtype == types.uint16 else array.dtype


def _address(context: Any, builder: Any, array_type: Any, array: Any, row: Any, column: Any, size: int) -> Any:
    """Pointer to `array[row, column : column + size]`. Rows may be strided; columns must be adjacent."""
    view = context.make_array(array_type)(context, builder, array)
    row, column = (builder.sext(index, cgutils.intp_t) for index in (row, column))
    if context.enable_boundscheck:
        rows, columns = cgutils.unpack_tuple(builder, view.shape)
        for index, extent in (row, rows), (column, columns), (builder.add(column, column.type(size - 1)), columns):
            cgutils.do_boundscheck(context, builder, index, extent)
    start = builder.bitcast(view.data, cgutils.voidptr_t)
    start = builder.gep(start, [builder.mul(row, builder.extract_value(view.strides, 0))])
    start = builder.gep(builder.bitcast(start, view.data.type), [column])
    return start


def _pieces(builder: Any, start: Any, size: int) -> Iterator[tuple[int, int, Any]]:
    """`size` elements from `start` as runs whose lengths are powers of two: offset, length and pointer."""
    offset = 0
    while offset < size:
        length = _padded(size - offset + 1) // 2
        kind = ir.VectorType(start.type.pointee, length)
        yield offset, length, builder.bitcast(builder.gep(start, [_I32(offset)]), kind.as_pointer())
        offset += length


@primitive
def load(array: Any, row: Any, column: Any, size: Any) -> Any:
    """`array[row, column : column + size]`. uint16 is read as bfloat16. A vector as `size` lends its length."""
    count = size.size if isinstance(size, Vector) else size.literal_value

    def emit(context: Any, builder: Any, data: Any, row: Any, column: Any, _: Any) -> Any:
        value: Any = None
        start = _address(context, builder, array, data, row, column, count)
        for offset, length, address in _pieces(builder, start, count):
            piece = builder.load(address, align=1)
            value = _join(builder, value, offset, piece, length) if offset else piece
        if array.dtype != types.uint16:
            return value
        bits = builder.zext(value, ir.VectorType(_I32, value.type.count))
        return builder.bitcast(builder.shl(bits, _constant(bits, 16)), ir.VectorType(ir.FloatType(), value.type.count))

    return Vector(_compute_type(array), count), emit


@primitive
def store(array: Any, row: Any, column: Any, vector: Any) -> Any:
    """`array[row, column : column + len(vector)] = vector`."""

    def emit(context: Any, builder: Any, data: Any, row: Any, column: Any, value: Any) -> Any:
        if array.dtype == types.uint16:
            bits = builder.bitcast(value, ir.VectorType(_I32, value.type.count))
            to_even = builder.and_(builder.lshr(bits, _constant(bits, 16)), _constant(bits, 1))
            bits = builder.add(bits, builder.add(to_even, _constant(bits, 0x7FFF)))
            bits = builder.select(builder.fcmp_unordered("uno", value, value), _constant(bits, 0x7FC00000), bits)
            value = builder.trunc(
                builder.lshr(bits, _constant(bits, 16)), ir.VectorType(ir.IntType(16), bits.type.count)
            )
        start = _address(context, builder, array, data, row, column, vector.size)
        for offset, length, address in _pieces(builder, start, vector.size):
            builder.store(_pick(builder, value, range(offset, offset + length)), address, align=1)
        return context.get_dummy_value()

    return types.none, emit


@primitive
def transpose_square(source: Any, row: Any, column: Any, result: Any, size: Any) -> Any:
    """Copy the square of `source` at (`row`, `column`), transposed, to (`column`, `row`). `size` is a power of two."""
    count = size.literal_value
    line, emit_load = load(source, row, column, size)
    _, emit_store = store(result, column, row, line)

    def emit(context: Any, builder: Any, given: Any, row: Any, column: Any, out: Any, _: Any) -> Any:
        lines = [emit_load(context, builder, given, builder.add(row, row.type(i)), column, None) for i in range(count)]
        for span in (1 << bit for bit in range(count.bit_length() - 1)):  # Swap the off-diagonal blocks of each size.
            upper = [lane + count - span if lane & span else lane for lane in range(count)]
            for i in (i for i in range(count) if not i & span):
                pair = lines[i], lines[i + span]
                lines[i] = _shuffle(builder, *pair, upper)
                lines[i + span] = _shuffle(builder, *pair, [lane + span for lane in upper])
        for i, value in enumerate(lines):
            emit_store(context, builder, out, builder.add(column, column.type(i)), row, value)
        return context.get_dummy_value()

    return types.none, emit


@primitive
def rows_in_registers(zeros: Any, most: Any) -> Any:
    """The `count` for `multiply_rows`: as many vectors like `zeros` as it can sum at once, up to `most`."""
    count = min(target.REGISTERS.product_rows(_padded(zeros.size) * zeros.dtype.bitwidth // 8), most.literal_value)
    return types.literal(count), lambda *_: cgutils.intp_t(count)


@primitive
def multiply_rows(
    zeros: Any, left: Any, first: Any, stop: Any, depth: Any, right: Any, column: Any, out: Any, add: Any, count: Any
) -> Any:
    """`out[rows] (+)= left[rows, :depth] @ right[:depth]` on one vector's columns, with all the sums in registers.

    The rows are `count` from `first` on. Those from `stop` on stand for the last one before it.
    The result is the largest of them in each lane.
    """
    emit_load, emit_old = (load(array, first, column, zeros)[1] for array in (right, out))
    emit_store = store(out, first, column, zeros)[1]

    def emit(context: Any, builder: Any, *values: Any) -> Any:
        start, factors, first, stop, steps, lines, column, result, adds, _ = values
        view, last = context.make_array(left)(context, builder, factors), builder.sub(stop, stop.type(1))
        rows = [builder.add(first, first.type(offset)) for offset in range(count.literal_value)]
        rows = [builder.select(builder.icmp_signed("<", row, last), row, last) for row in rows]
        sums = [cgutils.alloca_once_value(builder, start) for _ in rows]
        with cgutils.for_range(builder, builder.sext(steps, cgutils.intp_t)) as step:
            line = emit_load(context, builder, lines, step.index, column, None)
            for row, total in zip(rows, sums, strict=True):
                address = cgutils.get_item_pointer(
                    context, builder, left, view, [row, step.index], boundscheck=context.enable_boundscheck
                )
                factor = _as_vector(context, builder, builder.load(address), left.dtype, zeros)
                builder.store(_multiply_add(builder, line, factor, builder.load(total)), total)
        with builder.if_then(adds):  # Every row is read before any is written, because some may be the same.
            for row, total in zip(rows, sums, strict=True):
                old = emit_old(context, builder, result, row, column, None)
                builder.store(builder.fadd(builder.load(total), old), total)
        totals = [builder.load(total) for total in sums]
        for row, total in zip(rows, totals, strict=True):
            emit_store(context, builder, result, row, column, total)
        return reduce(partial(_larger, builder), totals)

    return zeros, emit


@primitive
def pointer(address: Any, like: Any) -> Any:
    """A pointer for `numba.carray`, to elements of the type of the number `like`."""
    result = types.CPointer(like)
    return result, lambda context, builder, value, _: builder.inttoptr(value, context.get_value_type(result))


@primitive
def prefetch(array: Any, row: Any, column: Any, size: Any) -> Any:
    """Start moving what `load` would read into the cache."""

    def emit(context: Any, builder: Any, data: Any, row: Any, column: Any, _: Any) -> Any:
        start = _address(context, builder, array, data, row, column, size.literal_value)
        start = builder.bitcast(start, cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [start.type, _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for offset in range(0, size.literal_value * array.dtype.bitwidth // 8, 64):
            builder.call(function, [builder.gep(start, [_I32(offset)]), _I32(0), _I32(3), _I32(1)])
        return context.get_dummy_value()

    return types.none, emit


@primitive
def full(array: Any, size: Any, fill: Any) -> Any:
    """`size` copies of `fill`, in the type that `load` gives for `array`."""
    result = Vector(_compute_type(array), size.literal_value)
    return result, lambda context, builder, _, __, value: _as_vector(context, builder, value, fill, result)


@primitive
def repeat(vector: Any, times: Any) -> Any:
    """`a b` becomes `a a b b`."""
    lanes = [lane for lane in range(vector.size) for _ in range(times.literal_value)]
    return Vector(vector.dtype, len(lanes)), lambda context, builder, value, _: _pick(builder, value, lanes)


@primitive
def tile(vector: Any, times: Any) -> Any:
    """`a b` becomes `a b a b`."""
    lanes = list(range(vector.size)) * times.literal_value
    return Vector(vector.dtype, len(lanes)), lambda context, builder, value, _: _pick(builder, value, lanes)


@primitive
def shuffle_pairs(vector: Any, first: Any, second: Any) -> Any:
    """Rebuild each pair from its own lanes: with 1 and 0, `a b c d` becomes `b a d c`."""
    lanes = [pair + side.literal_value for pair in range(0, vector.size, 2) for side in (first, second)]
    return vector, lambda context, builder, value, *_: _pick(builder, value, lanes)


@primitive
def join(left: Any, right: Any) -> Any:
    """One vector after the other."""
    result = Vector(left.dtype, left.size + right.size)
    return result, lambda context, builder, first, second: _join(builder, first, left.size, second, right.size)


@primitive
def narrow(vector: Any, like: Any) -> Any:
    """`vector` in the type of `like`, which is no wider."""
    result = Vector(like.dtype, vector.size)
    return result, lambda context, builder, value, _: builder.fptrunc(value, context.get_value_type(result))


def _fold(builder: Any, value: Any, groups: int, length: int, width: int) -> Any:
    """Add up, within each of `groups` runs of `length` lanes, its pieces of `width` lanes."""
    total = None
    for first in range(0, length, width):
        lanes = (
            group * length + lane if lane < length else value.type.count
            for group in range(groups)
            for lane in range(first, first + width)
        )
        piece = _pick(builder, value, lanes)
        total = piece if total is None else builder.fadd(total, piece, flags=_FUSE)
    return total


@primitive
def sum_runs(vector: Any, groups: Any) -> Any:
    """The sum of each of `groups` equal runs: `a b c d` becomes `a+b c+d`."""
    count = groups.literal_value

    def emit(context: Any, builder: Any, value: Any, _: Any) -> Any:
        length = vector.size // count
        register = math.gcd(length, 16)
        if register >= 4:  # Whole registers add without any shuffling.
            value, length = _fold(builder, value, count, length, register), register
        while length > 1:
            value, length = _fold(builder, value, count, length, _padded(length) // 2), _padded(length) // 2
        return value

    return Vector(vector.dtype, count), emit


@primitive
def sum_tiles(vector: Any, size: Any) -> Any:
    """The sum of the pieces of `size` lanes: `a b c d` becomes `a+c b+d`."""
    width = size.literal_value
    return Vector(vector.dtype, width), lambda context, builder, value, _: _fold(builder, value, 1, vector.size, width)


@primitive
def where(mask: Any, if_true: Any, if_false: Any) -> Any:
    """Choose lane by lane. One of the choices may be a scalar."""
    result = if_true if isinstance(if_true, Vector) else if_false

    def emit(context: Any, builder: Any, chosen: Any, left: Any, right: Any) -> Any:
        left = _as_vector(context, builder, left, if_true, result)
        return builder.select(chosen, left, _as_vector(context, builder, right, if_false, result))

    return result, emit


@primitive
def maximum(first: Any, second: Any) -> Any:
    """The larger of two vectors in each lane, or `second` where either is NaN."""
    return first, lambda context, builder, left, right: _larger(builder, left, right)


@primitive
def bits(mask: Any) -> Any:
    """An integer with one bit for each true lane of a mask whose length is a power of two."""

    def emit(context: Any, builder: Any, value: Any) -> Any:
        return builder.zext(builder.bitcast(value, ir.IntType(mask.size)), cgutils.intp_t)

    return types.intp, emit


def _call_llvm(builder: Any, name: str, value: Any) -> Any:
    name = f"llvm.{name}.v{value.type.count}{value.type.element.intrinsic_name}"
    function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(value.type, [value.type]), name)
    return builder.call(function, [value])


@primitive
def sqrt(vector: Any) -> Any:
    return vector, lambda context, builder, value: _call_llvm(builder, "sqrt", value)


@primitive
def magnitude(vector: Any) -> Any:
    return vector, lambda context, builder, value: _call_llvm(builder, "fabs", value)


@primitive
def squared(vector: Any) -> Any:
    """Unlike `x * x`, this is rounded before it is added to anything, so every machine gets the same sum."""
    return vector, lambda context, builder, value: builder.fmul(value, value)


@primitive
def largest(vector: Any) -> Any:
    """The largest lane of a vector without NaN, whose length is a power of two."""

    def emit(context: Any, builder: Any, value: Any) -> Any:
        while half := value.type.count // 2:
            low, high = _pick(builder, value, range(half)), _pick(builder, value, range(half, 2 * half))
            value = _larger(builder, low, high)
        return builder.extract_element(value, _I32(0))

    return vector.dtype, emit


def _horner(builder: Any, x: Any, coefficients: list[Any]) -> Any:
    return reduce(lambda total, coefficient: _multiply_add(builder, total, x, coefficient), reversed(coefficients))


@primitive
def polynomial(vector: Any, coefficients: Any) -> Any:
    """The value for a tuple of coefficients, the constant one first."""

    def emit(context: Any, builder: Any, x: Any, values: Any) -> Any:
        scalars = cgutils.unpack_tuple(builder, values)
        return _horner(builder, x, [_as_vector(context, builder, each, coefficients.dtype, vector) for each in scalars])

    return vector, emit


@primitive
def exp2(vector: Any) -> Any:
    """`2 ** x` for `x <= 0`. In float32 it is within 2 ulps down to -126, and 0 below -126.5."""

    def emit(context: Any, builder: Any, x: Any) -> Any:
        if vector.dtype == types.float64:
            return _call_llvm(builder, "exp2", x)
        x = _larger(builder, _constant(x, -127.0), x)  # With its bias, this exponent makes the number 0.
        # Adding 1.5 * 2**23 rounds to an integer and leaves that, with the exponent's bias, in the lowest bits.
        magic = _constant(x, 1.5 * 2**23 + 127)
        shifted = builder.fadd(x, magic)
        rest = builder.fsub(x, builder.fsub(shifted, magic))
        exponent = builder.bitcast(shifted, ir.VectorType(_I32, x.type.count))
        whole = builder.bitcast(builder.shl(exponent, _constant(exponent, 23)), x.type)
        series = _horner(builder, rest, [_constant(x, coefficient) for coefficient in _EXP2_SERIES])
        return _multiply_add(builder, series, builder.fmul(rest, whole), whole)  # The product overlaps the series.

    return vector, emit


@primitive
def uniform(seeds: Any, seed: Any, like: Any) -> Any:
    """A draw from [0, 1) for each pair of a lane of `seeds` and `seed`, all random int32, in the type of `like`."""
    result = Vector(like.dtype, seeds.size)

    def emit(context: Any, builder: Any, lanes: Any, single: Any, _: Any) -> Any:
        mixed = builder.xor(lanes, _as_vector(context, builder, single, seed, seeds))
        mixed = builder.mul(mixed, _constant(mixed, 0x7FEB352D))
        mixed = builder.xor(mixed, builder.lshr(mixed, _constant(mixed, 15)))
        mixed = builder.mul(mixed, _constant(mixed, 0x2C1B3C6D))
        whole = builder.sitofp(builder.lshr(mixed, _constant(mixed, 8)), context.get_value_type(result))
        return builder.fmul(whole, _constant(whole, 2.0**-24))

    return result, emit


def _define_operator(functions: list[Any], instruction: str) -> None:
    is_comparison = instruction[0] in "<=>"

    def apply(left: Any, right: Any) -> Any:
        operand = left if isinstance(left, Vector) else right

        def emit(context: Any, builder: Any, a: Any, b: Any) -> Any:
            a, b = _as_vector(context, builder, a, left, operand), _as_vector(context, builder, b, right, operand)
            if is_comparison:
                return builder.fcmp_ordered(instruction, a, b)
            return getattr(builder, instruction)(a, b, flags=_FUSE if instruction[0] == "f" else ())

        return (Vector(types.boolean, operand.size) if is_comparison else operand), emit

    for function in functions:
        primitive(function, apply)


_define_operator([operator.add, operator.iadd], "fadd")
_define_operator([operator.sub, operator.isub], "fsub")
_define_operator([operator.mul, operator.imul], "fmul")
_define_operator([operator.truediv], "fdiv")
_define_operator([operator.lt], "<")
_define_operator([operator.gt], ">")
_define_operator([operator.eq], "==")
_define_operator([operator.and_], "and_")
_define_operator([operator.or_], "or_")
