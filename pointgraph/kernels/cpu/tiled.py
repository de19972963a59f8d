"""A float32 linear or MLP in one kernel, a tile of tokens at a time, and its gradient.

Sizes and options are read at run time, so one compiled kernel serves them all. Tensors come as addresses, so callers
vouch for their types and shapes.
"""

import math
from collections.abc import Iterable
from functools import cache
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch
from numba import carray
from numpy import ndarray
from torch import Tensor

from pointgraph.kernels.cpu import steps
from pointgraph.kernels.cpu.products import LANES, aligned_empty, multiply, transpose
from pointgraph.kernels.cpu.runtime import threads
from pointgraph.kernels.cpu.runtime.jit import Code, Kernel, helper, routine
from pointgraph.kernels.cpu.runtime.simd import full, load, pointer, prefetch, store, sum_runs
from pointgraph.kernels.cpu.steps import TILE
from pointgraph.kernels.memory import empty
from pointgraph.kernels.operands import Gradients, Projection, Results

allocate = Projection.allocate
_LEAST_WORK, _USUAL_WORK = 2**19, 2**25  # Of a task, in multiply-adds.
_MAX_SUMS, _ROWS_PER_SUM = 32, 1024  # Each backward task has to clear its own sums of the weights' gradients.
_PARAMETERS = "weight", "bias", "out_weight", "out_bias", "norm_weight", "norm_bias"


class _Plan(NamedTuple):
    """A `Projection`. An absent tensor has address 0, and an absent norm a negative epsilon."""

    inputs: int
    hidden: int
    width: int
    pieces: int
    activation: int
    centres: bool
    norm_eps: float
    hidden_dropout_p: float
    dropout_p: float
    parameters: tuple[int, ...]
    """In the order of `_PARAMETERS`."""
    rows: int
    x: int
    hidden_seeds: int
    seeds: int
    row_scale: int
    kept: int
    """Where an MLP's hidden layer goes before its activation, if a backward on torch's products will need it."""


@helper
def _matrix(address: int, rows: int, columns: int) -> ndarray:
    return carray(pointer(address, np.float32(0)), (rows if address else 0, columns))


@helper
def _new_tile(channels: int) -> ndarray:
    return aligned_empty(channels + TILE, TILE, np.float32)


@helper
def _borrow(owner: ndarray) -> ndarray:
    """A view that counts no references, which takes atomic steps in every call. The owner must outlive it."""
    return _matrix(owner.ctypes.data, owner.shape[0], owner.shape[1])


@routine
def _product(left: ndarray, rows: int, depth: int, right: ndarray, columns: int, out: ndarray, add: bool) -> None:
    for column in range(0, columns, LANES):
        multiply(full(out, LANES, 0), left, rows, depth, right, column, out, add)


@helper
def _fetch(address: int, first: int, count: int, width: int) -> None:
    """Ask for rows early. A transpose jumps between them, which the processor does not foresee."""
    values = _matrix(address, 1, (first + max(count, 0)) * width)
    for place in range(first * width, (first + count) * width, 16):
        prefetch(values, 0, place, 1)


@routine
def _write(tile: ndarray, first: int, used: int, addend: int, address: int, width: int) -> None:
    out = _matrix(address, first + used, width)[first:]
    transpose(tile, width, used, out)
    if addend:
        total, extra = out.reshape(-1), _matrix(addend, first + used, width)[first:].reshape(-1)
        for i in range(np.uint64(len(total))):
            total[i] += extra[i]


@routine
def _linear(weight: int, bias: int, outputs: int, inputs: int, source: ndarray, out: ndarray) -> None:
    biases = _matrix(bias, 1, outputs)
    for channel in range(outputs if bias else 0):
        store(out, channel, 0, full(out, TILE, biases[0, channel]))
    _product(_matrix(weight, outputs, inputs), outputs, inputs, source, TILE, out, bias != 0)


@routine
def _drop(address: int, p: float, rows: int, first: int, tile: ndarray) -> None:
    if address:
        seeds = carray(pointer(address, np.int32(0)), rows + len(tile))
        steps.drop(seeds[first : min(first + TILE, rows)], seeds[rows:], p, tile)


@routine
def _begin(
    plan: _Plan, first: int, used: int, normed: ndarray, unit: ndarray, active: ndarray, slopes: ndarray
) -> None:
    """Everything before the last linear. The `slopes` of an MLP's hidden layer are left out if they have no rows."""
    weight, bias, out_weight, _, norm_weight, norm_bias = plan.parameters
    transpose(_matrix(plan.x, plan.rows, plan.inputs)[first:], used, plan.inputs, normed)
    for lane in range(used, TILE):  # Spare lanes repeat a real token, which is harmless.
        for channel in range(plan.inputs):
            normed[channel, lane] = normed[channel, 0]
    if plan.norm_eps >= 0:
        gain, shift = _matrix(norm_weight, 1, plan.inputs), _matrix(norm_bias, 1, plan.inputs)
        steps.normalise(gain, shift, plan.norm_eps, plan.centres, normed[: plan.inputs], unit)
    if out_weight:
        _linear(weight, bias, plan.hidden, plan.inputs, normed, active)
        if plan.kept:
            _write(active, first, used, 0, plan.kept, plan.hidden)
        steps.activate(plan.activation, active[: plan.hidden], slopes)
        _drop(plan.hidden_seeds, plan.hidden_dropout_p, plan.rows, first, active[: plan.hidden])
        _drop(plan.hidden_seeds, plan.hidden_dropout_p, plan.rows, first, slopes[: plan.hidden])


@routine
def _scale_branch(plan: _Plan, first: int, used: int, tile: ndarray) -> None:
    _drop(plan.seeds, plan.dropout_p, plan.rows, first, tile[: plan.width])
    if plan.row_scale:
        steps.scale_tokens(_matrix(plan.row_scale, 1, first + used)[0, first:], tile[: plan.width])


@Kernel
def _forward(start: int, stop: int, plan: _Plan, residual: int, pieces: tuple[int, int, int]) -> None:
    weight, bias, out_weight, out_bias, _, _ = plan.parameters
    tiles = _new_tile(plan.inputs), _new_tile(plan.inputs), _new_tile(plan.hidden), _new_tile(plan.width)
    size = plan.width // plan.pieces
    for first in range(start, stop, TILE):
        normed, unit, active, out = _borrow(tiles[0]), _borrow(tiles[1]), _borrow(tiles[2]), _borrow(tiles[3])
        used = min(TILE, stop - first)
        _begin(plan, first, used, normed, unit, active, active[:0])
        for piece in range(plan.pieces):
            _fetch(pieces[piece], first, used, size)
        _fetch(plan.x, first + TILE, min(TILE, stop - first - TILE), plan.inputs)
        if residual:
            _fetch(residual, first, used, size)
        if out_weight:
            _linear(out_weight, out_bias, plan.width, plan.hidden, active, out)
        else:
            _linear(weight, bias, plan.width, plan.inputs, normed, out)
        _scale_branch(plan, first, used, out)
        for piece in range(plan.pieces):
            _write(out[piece * size :], first, used, residual, pieces[piece], size)


@helper
def _split(sums: ndarray, shapes: tuple[tuple[int, int], ...]) -> tuple[ndarray, ndarray, ndarray]:
    """For each linear and the norm, a row for each output: its weights' gradients, then its bias's, lane by lane."""
    first, second = shapes[0][0] * shapes[0][1], shapes[1][0] * shapes[1][1]
    rest = sums[first:]
    return sums[:first].reshape(shapes[0]), rest[:second].reshape(shapes[1]), rest[second:].reshape(shapes[2])


@helper
def _add_bias_gradient(grad: ndarray, sums: ndarray) -> None:
    lanes = sums.shape[1] - TILE
    for channel in range(len(grad)):
        store(sums, channel, lanes, load(sums, channel, lanes, TILE) + load(grad, channel, 0, TILE))


@routine
def _transposed(weight: ndarray) -> ndarray:
    """A copy: a product that walked down the columns would crowd into a few of the cache's sets."""
    outputs, inputs = weight.shape
    out = aligned_empty(inputs, outputs, np.float32)
    transpose(weight, outputs, inputs, out)
    return out


@routine
def _linear_backward(
    transposed: ndarray, source: ndarray, used: int, grad: ndarray, learns: bool, sums: ndarray, rows: ndarray
) -> None:
    """Add to the linear's `sums`, and replace its input, `source`, by that one's gradient."""
    inputs, outputs = transposed.shape
    _add_bias_gradient(grad[:outputs], sums)
    if learns:
        transpose(source, inputs, used, rows)
        _product(grad, outputs, used, rows, inputs, sums, True)
    _product(transposed, inputs, outputs, grad, TILE, source, False)


@Kernel
def _backward(
    start: int,
    stop: int,
    plan: _Plan,
    grad_pieces: tuple[int, int, int],
    addend: int,
    grad_x: int,
    grads: tuple[int, ...],
    all_sums: ndarray,
    shapes: tuple[tuple[int, int], ...],
    grain: int,
) -> None:
    (weight, _, out_weight, _, norm_weight, _), size = plan.parameters, plan.width // plan.pieces
    all_sums[start // grain].fill(0)
    sums, out_sums, norm_sums = _split(all_sums[start // grain], shapes)
    tiles = _new_tile(plan.inputs), _new_tile(plan.inputs), _new_tile(plan.width)
    hidden_tiles = _new_tile(plan.hidden), _new_tile(plan.hidden)
    transposed = _transposed(_matrix(weight, plan.hidden, plan.inputs))
    out_transposed = _transposed(_matrix(out_weight, plan.width, plan.hidden))
    rows = aligned_empty(TILE, max(shapes[0][1], shapes[1][1]), np.float32)
    rows.fill(0)  # Its spare columns are multiplied too, and leftover subnormal numbers would be slow.
    for first in range(start, stop, TILE):
        normed, unit, grad = _borrow(tiles[0]), _borrow(tiles[1]), _borrow(tiles[2])
        active, slopes, used = _borrow(hidden_tiles[0]), _borrow(hidden_tiles[1]), min(TILE, stop - first)
        _begin(plan, first, used, normed, unit, active, slopes)
        if used < TILE:
            grad.fill(0)
        for piece in range(plan.pieces):
            transpose(_matrix(grad_pieces[piece], plan.rows, size)[first:], used, size, grad[piece * size :])
        for piece in range(plan.pieces):
            _fetch(grad_pieces[piece], first + TILE, min(TILE, stop - first - TILE), size)
        _fetch(plan.x, first + TILE, min(TILE, stop - first - TILE), plan.inputs)
        _fetch(grad_x, first, used, plan.inputs)
        _scale_branch(plan, first, used, grad)
        if out_weight:
            _linear_backward(out_transposed, active, used, grad, grads[2] != 0, out_sums, rows)
            steps.scale(active[: plan.hidden], slopes)
        grad_hidden = active if out_weight else grad
        _linear_backward(transposed, normed, used, grad_hidden, grads[0] != 0, sums, rows)
        if plan.norm_eps >= 0:
            _add_bias_gradient(normed[: plan.inputs], norm_sums)
            gain = _matrix(norm_weight, 1, plan.inputs)
            steps.normalise_backward(gain, plan.centres, normed[: plan.inputs], unit, norm_sums)
        _write(normed, first, used, addend, grad_x, plan.inputs)


@Kernel
def _collect(plan: _Plan, grads: tuple[int, ...], all_sums: ndarray, shapes: tuple[tuple[int, int], ...]) -> None:
    """Add up the tasks' sums, in order, into the parameters' gradients."""
    for task in range(1, len(all_sums)):
        for place in range(0, all_sums.shape[1], TILE):
            store(all_sums, 0, place, load(all_sums, 0, place, TILE) + load(all_sums, task, place, TILE))
    sizes = (plan.hidden, plan.inputs), (plan.width, plan.hidden), (plan.inputs, 1)
    for part, sums in enumerate(_split(all_sums[0], shapes)):
        outputs, inputs = sizes[part]
        weight, bias = _matrix(grads[2 * part], outputs, inputs), _matrix(grads[2 * part + 1], outputs, 1)
        for channel in range(len(weight)):
            if part == 2:
                store(sums, channel, 0, sum_runs(load(sums, channel, 0, TILE), 1))
            for column in range(np.uint64(inputs)):
                weight[channel, column] = sums[channel, column]
        for channel in range(len(bias)):
            store(bias, channel, 0, sum_runs(load(sums, channel, sums.shape[1] - TILE, TILE), 1))


def _addresses(tensors: Iterable[Tensor | None], copies: list[Tensor]) -> list[int]:
    """What does not lie in memory as it reads is copied. The caller keeps `copies` until its kernel is done."""
    addresses = []
    for tensor in tensors:
        if tensor is None:
            addresses.append(0)
        elif tensor.is_contiguous() and (address := tensor.data_ptr()) and not tensor.is_neg():
            addresses.append(address)
        else:
            copies.append(tensor.clone().contiguous())
            addresses.append(copies[-1].data_ptr())
    return addresses


def _settings(operands: Projection, copies: list[Tensor]) -> tuple[tuple[object, ...], int]:
    """The fields of the plan that do not depend on the input, and the multiply-adds for each row."""
    _, weight, bias, norm_weight, norm_bias, eps, centres, activation, hidden_p, out_weight, out_bias, p = operands[:12]
    (hidden, inputs), width = weight.shape, operands.width
    options = steps.ACTIVATIONS[activation], centres, -1.0 if eps is None else eps, float(hidden_p), float(p)
    parameters = tuple(_addresses((weight, bias, out_weight, out_bias, norm_weight, norm_bias), copies))
    work = hidden * (inputs + 12 + (0 if out_weight is None else width + 12))
    return (inputs, hidden, width, operands.pieces, *options, parameters), work


class _Forward:
    """The forward for one set of parameters, on any number of rows."""

    def __init__(self, operands: Projection) -> None:
        self.copies: list[Tensor] = []
        self.settings, self.work = _settings(operands, self.copies)
        self.pieces, self.columns = operands.pieces, operands.width // operands.pieces
        self.code: Code | None = None

    def __call__(self, operands: Projection, results: Results) -> None:
        residual = operands.x if operands.adds_input else operands.residual
        self.launch(operands.x, residual, operands.hidden_seeds, operands.seeds, operands.row_scale, *results)

    def infer(self, x: Tensor, residual: Tensor | None) -> list[Tensor]:
        """The pieces of the result, for a call without dropout or gradients."""
        shape, pieces = (x.shape[0], self.columns), []
        for _ in range(self.pieces):
            pieces.append(empty(shape, x))
        self.launch(x, residual, None, None, None, None, *pieces)
        return pieces

    def launch(self, x: Tensor, residual: Tensor | None, *others: Tensor | None) -> None:
        """`others` are the tensors that follow `x` in the plan, then the pieces to fill."""
        copies: list[Tensor] = []
        rows, (residual_at, *addresses) = x.shape[0], _addresses((residual, x, *others), copies)
        arguments = _Plan._make((*self.settings, rows, *addresses[:5])), residual_at, (*addresses[5:], 0, 0)[:3]
        tasks = threads.count_tasks(rows * self.work, _LEAST_WORK, _USUAL_WORK)
        self.code = self.code or _forward.for_ranges(*arguments)
        self.code.parallel(rows, -(-rows // (tasks * TILE)) * TILE, arguments)


def forward(operands: Projection, results: Results) -> None:
    _Forward(operands)(operands, results)


def bind(operands: Projection) -> SimpleNamespace | None:
    """This file, with a forward that has read the parameters' addresses; or `None` if one has to be copied."""
    bound = _Forward(operands)
    functions = SimpleNamespace(allocate=allocate, forward=bound, infer=bound.infer, backward=backward)
    return None if bound.copies else functions


@cache
def _shapes_of_sums(*widths: int) -> tuple[tuple[int, int], ...]:
    """Those that `_split` takes, for the input's, the hidden layer's and an MLP's output's widths."""
    inputs, hidden, width = [-(-size // TILE) * TILE for size in widths]
    return (hidden, inputs + TILE), (width, hidden + TILE), (inputs, 2 * TILE)


def backward(operands: Projection, saved: Results, grad_results: Results, wanted: list[str]) -> Gradients:
    """It recomputes the hidden layer, so nothing was saved."""
    if not operands.x.shape[0]:
        return {name: torch.zeros_like(getattr(operands, name)) for name in wanted}
    copies: list[Tensor] = []
    x, grads = operands.x, {"x": empty(operands.x.shape, operands.x)}
    for name in set(wanted).intersection(_PARAMETERS):
        grads[name] = x.new_empty(getattr(operands, name).shape)
    (settings, work), rows = _settings(operands, copies), x.shape[0]
    per_row = x, operands.hidden_seeds, operands.seeds, operands.row_scale, None
    grad_pieces = operands.grad_pieces(grad_results)  # It may make zeros, which must outlive their addresses.
    addresses = _addresses((*per_row, *map(grads.get, _PARAMETERS), *grad_pieces), copies)
    plan, grad_x = _Plan._make((*settings, rows, *addresses[:5])), grads["x"].data_ptr()
    targets, pieces = tuple(addresses[5:11]), (*addresses[11:], 0, 0)[:3]
    most_tasks = min(rows // _ROWS_PER_SUM + 1, _MAX_SUMS)
    tasks = threads.count_tasks(3 * rows * work, _LEAST_WORK, max(_USUAL_WORK, 3 * rows * work // most_tasks))
    grain = -(-rows // (tasks * TILE)) * TILE

    shapes = _shapes_of_sums(plan.inputs, plan.hidden, plan.width if plan.parameters[2] else 0)
    sums = empty((-(-plan.rows // grain), sum(map(math.prod, shapes))), operands.x).numpy()
    addend = pieces[0] if operands.adds_input else 0
    _backward.parallel(plan.rows, grain, plan, pieces, addend, grad_x, targets, sums, shapes, grain)
    _collect(plan, targets, sums, shapes)
    return grads
