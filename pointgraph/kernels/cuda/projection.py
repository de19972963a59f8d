"""A narrow linear or MLP, with its norm, dropout and residual, in one kernel forward and one backward.

Backward recomputes the norm and the hidden layer, and leaves the weights' gradients to cuBLAS. Sums over rows are
written for each program and added afterwards, so there are no atomics.
"""

import sys
from functools import lru_cache
from types import ModuleType, SimpleNamespace
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pointgraph.kernels.cuda import launch, wide
from pointgraph.kernels.cuda.launch import TYPES, all_packed, block, has_tensor_cores, packed, strided
from pointgraph.kernels.cuda.steps import activate, drop, normalise, normalise_backward, vector
from pointgraph.kernels.cuda.tiles import own_rows, read, write
from pointgraph.kernels.memory import joined
from pointgraph.kernels.operands import Gradients, Projection, Results

SAVED = (0,)
_THIS_FILE = sys.modules[__name__]
MAX_WIDTHS = {torch.float16: 128, torch.bfloat16: 128, torch.float32: 64}
"""A tile of wider rows does not fit the registers."""
_ROWS = 64
_NARROWED_FROM = 2**14  # Smaller weights stay in the first cache, so the kernel narrows them and saves a launch.


class _Shape(NamedTuple):
    inputs: int
    input_block: int
    hidden: int
    width: int
    output_block: int
    piece: int
    """Columns in each piece of the result."""
    has_norm: bool
    centres: bool
    adds_input: bool
    activation: str
    product: tl.dtype
    precision: str | None
    rows: int
    step: int
    """Columns of the first product that are worked out at a time."""


class _Inputs(NamedTuple):
    x: Tensor
    weight: Tensor
    out_weight: Tensor | None
    bias: Tensor | None
    out_bias: Tensor | None
    norm_weight: Tensor | None
    norm_bias: Tensor | None
    hidden_seeds: Tensor | None
    seeds: Tensor | None
    row_scale: Tensor | None


class _Grads(NamedTuple):
    """After `x` and `sums`, the operands of the weights' gradients, where the inputs do not hold them already."""

    x: Tensor
    sums: Tensor
    """For each program, the gradients of the norm's weight and bias, then of the two linears' biases."""
    normed: Tensor | None
    hidden: Tensor | None
    active: Tensor | None
    branch: Tensor | None


@triton.jit
def _plus_bias(values, bias, column, SIZE: tl.constexpr):
    return values if bias is None else values + vector(bias, column, SIZE)


@triton.jit
def _matrix(weight, output, input, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, S: tl.constexpr):
    """A tile of a weight. It is transposed if `output` runs along the columns."""
    return tl.load(weight + output * INPUTS + input, (output < OUTPUTS) & (input < INPUTS), 0).to(S.product)


@triton.jit
def _unit(inputs, row, real, eps, S: tl.constexpr):
    """The norm's plain result, and 1 / deviation."""
    x = read(inputs.x, row * S.inputs, real, S.inputs, S.input_block).to(tl.float32)
    return normalise(x, real, eps, S.inputs, S.centres)


@triton.jit
def _normed(inputs, row, real, eps, S: tl.constexpr):
    if S.has_norm:
        x, channel = _unit(inputs, row, real, eps, S)[0], tl.arange(0, S.input_block)
        if inputs.norm_weight is not None:
            x *= vector(inputs.norm_weight, channel, S.inputs)
        return _plus_bias(x, inputs.norm_bias, channel, S.inputs).to(S.product)
    else:
        return read(inputs.x, row * S.inputs, real, S.inputs, S.input_block).to(S.product)


@triton.jit
def _scale_branch(values, inputs, p, row, count, column, S: tl.constexpr):
    values = drop(values, inputs.seeds, p, row, count, column, S.width)
    return values if inputs.row_scale is None else values * tl.load(inputs.row_scale + row, row < count, 0)


@triton.jit
def _finish(branch, inputs, residual, out, p, row, count, first, offset, S: tl.constexpr):
    """Write the columns from `first` on of the piece `out`, which starts at column `offset` of the whole."""
    column = first + tl.arange(0, branch.shape[1])
    cells, live = row * S.piece + column[None, :], (row < count) & (column < S.piece)[None, :]
    branch = _scale_branch(branch, inputs, p, row, count, offset + column, S)
    if residual is not None:
        branch += tl.load(residual + cells, live, 0).to(tl.float32)
    tl.store(out + cells, branch.to(out.dtype.element_ty), live)


@triton.jit
def _first_product(normed, inputs, column, S: tl.constexpr):
    weight = _matrix(inputs.weight, column[None, :], tl.arange(0, S.input_block)[:, None], S.hidden, S.inputs, S)
    return _plus_bias(tl.dot(normed, weight, input_precision=S.precision), inputs.bias, column, S.hidden)


@triton.jit(do_not_specialize=["count"])
def _forward(inputs, residual, pieces, count, eps, hidden_p, p, S: tl.constexpr):
    row = own_rows(S.rows)
    normed = _normed(inputs, row, row < count, eps, S)
    if inputs.out_weight is None:
        for piece in tl.static_range(len(pieces)):
            for first in range(0, S.piece, S.step):
                branch = _first_product(normed, inputs, piece * S.piece + first + tl.arange(0, S.step), S)
                _finish(branch, inputs, residual, pieces[piece], p, row, count, first, piece * S.piece, S)
    else:
        total, output = tl.full([S.rows, S.output_block], 0, tl.float32), tl.arange(0, S.output_block)
        for first in range(0, S.hidden, S.step):
            column = first + tl.arange(0, S.step)
            active = activate(_first_product(normed, inputs, column, S), S.activation)[0]
            active = drop(active, inputs.hidden_seeds, hidden_p, row, count, column, S.hidden).to(S.product)
            weight = _matrix(inputs.out_weight, output[None, :], column[:, None], S.width, S.hidden, S)
            total = tl.dot(active, weight, total, input_precision=S.precision)
        _finish(
            _plus_bias(total, inputs.out_bias, output, S.width), inputs, residual, pieces[0], p, row, count, 0, 0, S
        )


@triton.jit
def _keep(buffer, sums, values, row, count, column, live, WIDTH: tl.constexpr):
    """Write those of a matrix's columns that are `live` to `buffer`, and their sums to `sums`, if either is given."""
    if buffer is not None:
        tl.store(
            buffer + row * WIDTH + column[None, :], values.to(buffer.dtype.element_ty), (row < count) & live[None, :]
        )
    if sums is not None:
        tl.store(sums + column, tl.sum(values, 0), live)


@triton.jit(do_not_specialize=["count"])
def _backward(inputs, grad_pieces, grads, count, eps, hidden_p, p, STRIDES: tl.constexpr, S: tl.constexpr):
    row, channel = own_rows(S.rows), tl.arange(0, S.input_block)
    real, sums = row < count, grads.sums + tl.program_id(0).to(tl.int64) * (2 * S.inputs + S.hidden + S.width)
    bias_sums = None if inputs.bias is None else sums + 2 * S.inputs
    normed, total = _normed(inputs, row, real, eps, S), tl.full([S.rows, S.input_block], 0, tl.float32)
    _keep(grads.normed, None, normed, row, count, channel, channel < S.inputs, S.inputs)
    if inputs.out_weight is None:
        for piece in tl.static_range(len(grad_pieces)):
            for first in range(0, S.piece, S.step):
                own = first + tl.arange(0, S.step)
                column, live = piece * S.piece + own, own < S.piece
                grad = tl.load(grad_pieces[piece] + row * STRIDES[piece] + own[None, :], real & live[None, :], 0)
                grad = _scale_branch(grad.to(tl.float32), inputs, p, row, count, column, S)
                _keep(grads.hidden, bias_sums, grad, row, count, column, live, S.hidden)
                weight = _matrix(inputs.weight, column[:, None], channel[None, :], S.hidden, S.inputs, S)
                total = tl.dot(grad.to(S.product), weight, total, input_precision=S.precision)
    else:
        output = tl.arange(0, S.output_block)
        branch = read(grad_pieces[0], row * STRIDES[0], real, S.width, S.output_block).to(tl.float32)
        branch = _scale_branch(branch, inputs, p, row, count, output, S)
        _keep(grads.branch, sums + 2 * S.inputs + S.hidden, branch, row, count, output, output < S.width, S.width)
        branch = branch.to(S.product)
        for first in range(0, S.hidden, S.step):
            column = first + tl.arange(0, S.step)
            weight = _matrix(inputs.weight, column[:, None], channel[None, :], S.hidden, S.inputs, S)
            hidden = tl.dot(normed, tl.trans(weight), input_precision=S.precision)
            active, slope = activate(_plus_bias(hidden, inputs.bias, column, S.hidden), S.activation)
            out_weight = _matrix(inputs.out_weight, output[:, None], column[None, :], S.width, S.hidden, S)
            grad = tl.dot(branch, out_weight, input_precision=S.precision) * slope
            active = drop(active, inputs.hidden_seeds, hidden_p, row, count, column, S.hidden)
            grad = drop(grad, inputs.hidden_seeds, hidden_p, row, count, column, S.hidden)
            _keep(grads.active, None, active, row, count, column, column < S.hidden, S.hidden)
            _keep(grads.hidden, bias_sums, grad, row, count, column, column < S.hidden, S.hidden)
            total = tl.dot(grad.to(S.product), weight, total, input_precision=S.precision)
    if S.has_norm:
        unit, inverse = _unit(inputs, row, real, eps, S)
        _keep(None, sums, total * unit, row, count, channel, channel < S.inputs, S.inputs)
        _keep(None, sums + S.inputs, total, row, count, channel, channel < S.inputs, S.inputs)
        if inputs.norm_weight is not None:
            total *= vector(inputs.norm_weight, channel, S.inputs)
        total = normalise_backward(total, unit, inverse, S.inputs, S.centres)
    if S.adds_input:
        total += read(grad_pieces[0], row * STRIDES[0], real, S.inputs, S.input_block).to(tl.float32)
    write(grads.x, row * S.inputs, real, total, S.inputs)


def choose(operands: Projection, must_run: bool = False) -> ModuleType | None:
    """This file for narrow layers, and `wide` for others, unless torch's own operations are as good."""
    x, limit = operands.x, MAX_WIDTHS.get(operands.cast or operands.x.dtype, 0)
    if not must_run and not has_tensor_cores(x.device):
        return None
    if x.shape[1] <= limit and (operands.out_weight is None or operands.width <= limit):
        return _THIS_FILE
    return wide if must_run or wide.serves(operands) else None


def _shape(operands: Projection, step: int) -> _Shape:
    (hidden, inputs), options = operands.weight.shape, (operands.centres, operands.adds_input, operands.activation)
    dtype, has_norm = operands.cast or operands.x.dtype, operands.norm_eps is not None
    return _fit_shape(dtype, inputs, hidden, operands.width, operands.pieces, step, (has_norm, *options))


@lru_cache(maxsize=1024)
def _fit_shape(
    dtype: torch.dtype,
    inputs: int,
    hidden: int,
    width: int,
    pieces: int,
    step: int,
    options: tuple[bool, bool, bool, str],
) -> _Shape:
    piece = width // pieces
    step = min(step, block(hidden // pieces, 16), 32 if dtype is torch.float32 or piece % 64 == 32 else 64)
    sizes = inputs, block(inputs, 16), hidden, width, block(width, 16), piece
    return _Shape(*sizes, *options, TYPES[dtype], launch.product_precision(dtype), _ROWS, step)


def _inputs(operands: Projection, narrowed: Tensor | None) -> _Inputs:
    """The weights are their own, or those that lie one after the other in `narrowed`."""
    weight, out_weight = operands.weight, operands.out_weight
    if narrowed is not None:
        weight, out_weight = wide.split(narrowed, weight, out_weight)
    vectors = operands.bias, operands.out_bias, operands.norm_weight, operands.norm_bias
    per_row = operands.hidden_seeds, operands.seeds, operands.row_scale
    return _Inputs._make(all_packed(operands.x, weight, out_weight, *vectors, *per_row))


def _numbers(operands: Projection) -> tuple[float, float, float]:
    return operands.norm_eps or 0.0, float(operands.hidden_dropout_p), float(operands.dropout_p)


def _is_narrowed(operands: Projection) -> bool:
    size = operands.weight.numel() + (0 if operands.out_weight is None else operands.out_weight.numel())
    return operands.cast is not None and size >= _NARROWED_FROM


def allocate(operands: Projection) -> Results:
    """In place of the hidden layer, the first result keeps the weights as autocast narrows them."""
    results = operands.allocate()
    if _is_narrowed(operands):
        results[0] = operands.x.new_empty(wide.joint_size(operands.weight, operands.out_weight), dtype=operands.cast)
    return results


def forward(operands: Projection, results: Results) -> None:
    inputs, residual = _inputs(operands, results[0]), operands.x if operands.adds_input else operands.residual
    if results[0] is not None:
        wide.narrow([inputs.weight, inputs.out_weight], [operands.weight, operands.out_weight])
    _launch_forward(inputs, residual, tuple(results[1:]), _numbers(operands), _forward_shape(operands))


def _forward_shape(operands: Projection) -> _Shape:
    return _shape(operands, 64 if operands.out_weight is None else 32)


def _launch_forward(
    inputs: _Inputs, residual: Tensor | None, pieces: Results, numbers: tuple[float, ...], shape: _Shape
) -> None:
    count, stages = inputs.x.shape[0], 1 if inputs.out_weight is None else 3
    arguments = inputs, inputs.x if shape.adds_input else packed(residual), pieces, count, *numbers, shape
    launch.launch(_forward, -(-count // _ROWS), inputs.x, *arguments, num_stages=stages)


def bind(operands: Projection) -> SimpleNamespace | None:
    """This file, with an `infer` that has read the parameters already; or `None` if one has to be copied."""
    parameters = _inputs(operands, None)[1:7]
    if any(each is not None and not any(each is given for given in operands) for each in parameters):
        return None
    numbers, shape, pieces = _numbers(operands), _forward_shape(operands), range(operands.pieces)
    dtype = operands.result_dtype()

    def infer(x: Tensor, residual: Tensor | None) -> tuple[Tensor, ...]:
        results = tuple([x.new_empty(x.shape[0], shape.piece, dtype=dtype) for _ in pieces])
        _launch_forward(_Inputs._make((packed(x), *parameters, None, None, None)), residual, results, numbers, shape)
        return results

    functions = SimpleNamespace(SAVED=SAVED, allocate=allocate, forward=forward, backward=backward)
    functions.infer = None if _is_narrowed(operands) else infer
    return functions


def backward(operands: Projection, saved: Results, grad_results: Results, wanted: list[str]) -> Gradients:
    inputs, shape = _inputs(operands, saved[0]), _shape(operands, 64)
    x, dtype, pieces = inputs.x, operands.cast or inputs.x.dtype, [*map(strided, operands.grad_pieces(grad_results))]
    count, is_mlp = x.shape[0], inputs.out_weight is not None
    learns, learns_out = "weight" in wanted, "out_weight" in wanted
    # Attention leaves the gradients of queries, keys and values side by side, so they often need no copy.
    is_unchanged = pieces[0].dtype is dtype and inputs.seeds is None and inputs.row_scale is None
    whole = joined(pieces) if is_unchanged else None

    def buffer(is_needed: bool, width: int) -> Tensor | None:
        return x.new_empty(count, width, dtype=dtype) if is_needed else None

    programs, sizes = -(-count // _ROWS), [shape.inputs, shape.inputs, shape.hidden, shape.width]
    grads = _Grads(
        x=torch.empty_like(x),
        sums=x.new_empty(programs, sum(sizes), dtype=torch.float32),
        normed=buffer(learns and (shape.has_norm or x.dtype is not dtype), shape.inputs),
        hidden=buffer(learns and (is_mlp or whole is None), shape.hidden),
        active=buffer(learns_out, shape.hidden),
        branch=buffer(learns_out and whole is None, shape.width),
    )
    strides = tuple([piece.stride(0) for piece in pieces])
    arguments = inputs, tuple(pieces), grads, count, *_numbers(operands), strides, shape
    launch.launch(_backward, programs, x, *arguments, num_stages=2)
    named = {"x": grads.x}
    if not set(wide.VECTORS).isdisjoint(wanted):
        named |= zip(wide.VECTORS, grads.sums.sum(0).split_with_sizes(sizes), strict=True)
    if learns:
        grad, source = whole if grads.hidden is None else grads.hidden, x if grads.normed is None else grads.normed
        named["weight"] = wide.weight_gradient(grad, source, operands)
    if grads.active is not None:
        branch = whole if grads.branch is None else grads.branch
        named["out_weight"] = wide.weight_gradient(branch, grads.active, operands)
    return named
