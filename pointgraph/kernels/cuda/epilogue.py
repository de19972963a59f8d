"""Bias, norm, activation, rotation, dropout, cast and residual in one pass over memory, and their gradient in another.

Backward recomputes the forward from its input. Sums over rows are written for each program and added afterwards, so
there are no atomics.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pointgraph.kernels.cuda import launch
from pointgraph.kernels.cuda.launch import all_packed, block, packed, strided
from pointgraph.kernels.cuda.steps import activate, drop, normalise, normalise_backward, vector
from pointgraph.kernels.operands import Epilogue, Gradients, Results

DTYPES = torch.float16, torch.bfloat16, torch.float32
MAX_WIDTH = 4096
"""A norm's row has to fit the registers."""
PLAIN_GRADIENTS = "table", "row_scale"
ROWS = 32
"""The least rows of a program. Each has its own row of partial sums."""
_CELLS, _MOST_COLUMNS = 2048, 256  # Of a tile. Without a norm or a rotation, a row is cut into several.
allocate = Epilogue.allocate


class Steps(NamedTuple):
    """The tensors of an `Epilogue`, contiguous but for the rows of `x`, with seeds for dropout after the rotation."""

    x: Tensor | None
    bias: Tensor | None = None
    scale: Tensor | None = None
    shift: Tensor | None = None
    table: Tensor | None = None
    seeds: Tensor | None = None
    row_scale: Tensor | None = None


class Settings(NamedTuple):
    eps: float | None = None
    centres: bool = True
    activation: str = "identity"
    dropout_p: float = 0.0


class Targets(NamedTuple):
    """What backward fills, of which any may be absent."""

    grad_x: Tensor | None
    result: Tensor | None = None
    """The forward's result once more, for a weight's gradient."""
    bias_sums: Tensor | None = None
    """Like the next two, columns of one matrix that has a row for each program."""
    scale_sums: Tensor | None = None
    shift_sums: Tensor | None = None


class _Shape(NamedTuple):
    width: int
    heads: int
    table_heads: int
    has_norm: bool
    centres: bool
    activation: str
    columns: int
    tile_rows: int
    rows: int
    """Of a program, which takes them a tile at a time."""


@triton.jit
def _own_cells(S: tl.constexpr):
    """This program's number among those of its columns, and those columns."""
    program, parts = tl.program_id(0).to(tl.int64), (S.width + S.columns - 1) // S.columns
    return program // parts, (program % parts * S.columns + tl.arange(0, S.columns)).to(tl.int32)


@triton.jit
def _read(base, stride, row, column, live, S: tl.constexpr):
    """Rows are pairs of a point and a head, and points lie `stride` apart."""
    return tl.load(base + row // S.heads * stride + row % S.heads * S.width + column[None, :], live, 0).to(tl.float32)


@triton.jit
def _activated(steps, stride, row, column, real, eps, S: tl.constexpr):
    """The values before the rotation, the activation's slopes, the norm's plain result and 1 / deviation."""
    unit, inverse = _read(steps.x, stride, row, column, real & (column < S.width)[None, :], S), 1.0
    if steps.bias is not None:
        unit = tl.where(real, unit + vector(steps.bias, column, S.width), 0)
    if S.has_norm:
        unit, inverse = normalise(unit, real, eps, S.width, S.centres)
    values = unit
    if steps.scale is not None:
        values *= vector(steps.scale, column, S.width)
    if steps.shift is not None:
        values += vector(steps.shift, column, S.width)
    values, slope = activate(values, S.activation)
    return values, slope, unit, inverse


@triton.jit
def _rotate(values, table, row, column, live, DIRECTION: tl.constexpr, S: tl.constexpr):
    if table is not None:
        start = (row // S.heads * S.table_heads + row % S.heads % S.table_heads) * S.width
        turn = tl.load(table + start + column[None, :], live, 0).to(tl.float32)
        cos, sin = tl.split(tl.reshape(turn, S.tile_rows, S.columns // 2, 2))
        even, odd = tl.split(tl.reshape(values, S.tile_rows, S.columns // 2, 2))
        turned = tl.join(even * cos - odd * (sin * DIRECTION), odd * cos + even * (sin * DIRECTION))
        values = tl.reshape(turned, S.tile_rows, S.columns)
    return values


@triton.jit
def _scale_branch(values, steps, p, row, count, column, WIDTH: tl.constexpr):
    values = drop(values, steps.seeds, p, row, count, column, WIDTH)
    if steps.row_scale is not None:
        values *= tl.load(steps.row_scale + row, row < count, 0)
    return values


@triton.jit(do_not_specialize=["count"])
def _forward(steps, residual, out, count, stride, eps, p, S: tl.constexpr):
    number, column = _own_cells(S)
    for first in range(0, S.rows, S.tile_rows):
        row = (number * S.rows + first + tl.arange(0, S.tile_rows))[:, None]
        live, cells = (row < count) & (column < S.width)[None, :], row * S.width + column[None, :]
        values = _activated(steps, stride, row, column, row < count, eps, S)[0]
        values = _rotate(values, steps.table, row, column, live, 1, S)
        values = _scale_branch(values, steps, p, row, count, column, S.width)
        if residual is not None:
            values += tl.load(residual + cells, live, 0).to(tl.float32)
        tl.store(out + cells, values.to(out.dtype.element_ty), live)


@triton.jit
def _store_sums(sums, start, column, totals, S: tl.constexpr):
    if sums is not None:
        tl.store(sums + start + column, tl.sum(totals, 0), column < S.width)


@triton.jit(do_not_specialize=["count"])
def _backward(steps, grads, strides, addend, targets, count, stride, sums_stride, eps, p, S: tl.constexpr):
    """Several `grads` are pieces that lie side by side in the result. They cannot go with a norm or an activation."""
    number, column = _own_cells(S)
    for piece in tl.static_range(len(grads)):
        offset = piece * S.width
        bias_totals = tl.full([S.tile_rows, S.columns], 0, tl.float32)
        scale_totals = tl.full([S.tile_rows, S.columns], 0, tl.float32)
        shift_totals = tl.full([S.tile_rows, S.columns], 0, tl.float32)
        for first in range(0, S.rows, S.tile_rows):
            row = (number * S.rows + first + tl.arange(0, S.tile_rows))[:, None]
            live = (row < count) & (column < S.width)[None, :]
            cells = row * (len(grads) * S.width) + offset + column[None, :]
            grad = _read(grads[piece], strides[piece], row, column, live, S)
            grad = _scale_branch(grad, steps, p, row, count, offset + column, len(grads) * S.width)
            grad = _rotate(grad, steps.table, row, column, live, -1, S)
            if steps.x is not None:
                values, slope, unit, inverse = _activated(steps, stride, row, column, row < count, eps, S)
                if targets.result is not None:
                    values = _scale_branch(values, steps, p, row, count, column, S.width)
                    tl.store(targets.result + cells, values.to(targets.result.dtype.element_ty), live)
                grad *= slope
                shift_totals += grad
                scale_totals += grad * unit
                if steps.scale is not None:
                    grad *= vector(steps.scale, column, S.width)
                if S.has_norm:
                    grad = normalise_backward(grad, unit, inverse, S.width, S.centres)
            bias_totals += grad
            if addend is not None:
                grad += tl.load(addend + cells, live, 0).to(tl.float32)
            if targets.grad_x is not None:
                tl.store(targets.grad_x + cells, grad.to(targets.grad_x.dtype.element_ty), live)
        _store_sums(targets.bias_sums, number * sums_stride + offset, column, bias_totals, S)
        _store_sums(targets.scale_sums, number * sums_stride, column, scale_totals, S)
        _store_sums(targets.shift_sums, number * sums_stride, column, shift_totals, S)


@lru_cache(maxsize=1024)
def _fit_shape(row_shape: torch.Size, table_heads: int, has_norm: bool, centres: bool, activation: str) -> _Shape:
    width, heads = row_shape[-1], row_shape[0] if len(row_shape) == 2 else 1
    columns = block(width if has_norm or table_heads else min(width, _MOST_COLUMNS), 2)
    tile_rows = max(_CELLS // columns, 1)
    tile_rows = tile_rows if len(row_shape) == 2 else min(tile_rows, ROWS)
    options = has_norm, centres, activation
    return _Shape(width, heads, table_heads or 1, *options, columns, tile_rows, max(tile_rows, ROWS))


def _shape(like: Tensor, steps: Steps, settings: Settings) -> _Shape:
    table_heads = 0 if steps.table is None else steps.table.shape[1]
    return _fit_shape(like.shape[1:], table_heads, settings.eps is not None, settings.centres, settings.activation)


def _launch(kernel: triton.JITFunction, like: Tensor, shape: _Shape, *arguments: object) -> None:
    programs = -(-like.shape[0] * shape.heads // shape.rows) * -(-shape.width // shape.columns)
    warps = min(max(shape.columns * shape.tile_rows // 256, 1), 16)
    launch.launch(kernel, programs, like, *arguments, shape, num_warps=warps, num_stages=1)


def run(steps: Steps, settings: Settings, residual: Tensor | None, out: Tensor) -> None:
    """Fill `out`. It and `residual` are contiguous."""
    assert steps.x is not None
    shape, numbers = _shape(out, steps, settings), (settings.eps or 0.0, float(settings.dropout_p))
    _launch(_forward, out, shape, steps, residual, out, out.shape[0] * shape.heads, steps.x.stride(0), *numbers)


def run_backward(
    steps: Steps, settings: Settings, grads: Sequence[Tensor], targets: Targets, addend: Tensor | None = None
) -> None:
    """Fill `targets` from the `strided` gradient of the result. Without `steps.x`, the steps must be linear in it."""
    like, shape = grads[0], _shape(grads[0], steps, settings)
    sums = next((each for each in targets[2:] if each is not None), None)
    strides = 0 if steps.x is None else steps.x.stride(0), 0 if sums is None else sums.stride(0)
    given = steps, tuple(grads), tuple([grad.stride(0) for grad in grads]), addend, targets
    numbers = like.shape[0] * shape.heads, *strides, settings.eps or 0.0, float(settings.dropout_p)
    _launch(_backward, like, shape, *given, *numbers)


def _read_operands(operands: Epilogue) -> tuple[Steps, Settings]:
    tensors = all_packed(operands.bias, operands.scale, operands.shift, operands.table, None, operands.row_scale)
    return Steps(strided(operands.x), *tensors), Settings(operands.eps, operands.centres, operands.activation)


def forward(operands: Epilogue, results: list[Tensor]) -> None:
    run(*_read_operands(operands), packed(operands.residual), results[0])


def backward(operands: Epilogue, saved: Results, grad_results: list[Tensor], wanted: list[str]) -> Gradients:
    x, (steps, settings) = operands.x, _read_operands(operands)
    shape, names = _shape(x, steps, settings), [name for name in ("bias", "scale", "shift") if name in wanted]
    sums = x.new_empty(-(-x.shape[0] * shape.heads // shape.rows), len(names), shape.width, dtype=torch.float32)
    columns = dict(zip(names, sums.unbind(1), strict=True))
    targets = Targets(x.new_empty(x.shape), None, columns.get("bias"), columns.get("scale"), columns.get("shift"))
    run_backward(steps, settings, [strided(grad_results[0])], targets)
    return {"x": targets.grad_x, **dict(zip(names, sums.sum(0) if names else (), strict=True))}
