"""Submanifold convolution: for each tap, gather the occupied pairs into the cache, multiply, and add the products.

A task owns its part of the result and takes the taps in order, so the bits depend on neither threads nor other clouds.
"""

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from pointgraph.kernels.cpu.products import LANES, aligned_empty, multiply, transpose
from pointgraph.kernels.cpu.runtime import threads
from pointgraph.kernels.cpu.runtime.jit import Kernel, helper, routine
from pointgraph.kernels.cpu.runtime.simd import full, load, prefetch, store
from pointgraph.kernels.memory import empty
from pointgraph.kernels.operands import Convolution, Gradients, Results

_CACHED_WEIGHTS = 2**16  # Of one tap in one task, so that they stay in the second-level cache.
_MOST_ROWS, _LEAST_ROWS = 4096, 256  # Of a task, which rearranges all of its weights once.
_PAIRS = 24  # Gathered at a time. Every height of `multiply`'s blocks divides it.
_SIDE, _SUMMED_PAIRS = 128, 96  # A task's square of the weight's gradient, and the pairs added to it at a time.
_SKEW = 16  # Spare columns, which keep the rows of a scratch matrix out of each other's cache sets.
_MOST_PARTIAL_SUMS = 2**22  # Of the weight's gradient.
allocate = Convolution.allocate


@Kernel
def _match_lines(
    start: int, stop: int, table: ndarray, keys: ndarray, order: ndarray, x_step: int, y_step: int, size: int
) -> None:
    """Merge the sorted keys with themselves, shifted to a line of taps. Each pair found also fills the opposite tap."""
    reach, count = size // 2, len(keys)
    for line in range(start, stop):
        shift, first = (line // size - reach) * x_step + (line % size - reach) * y_step - reach, 0
        for place in range(count):
            wanted = keys[place] + shift  # No line up to the centre's passes the voxel's own key.
            while keys[first] < wanted:
                first += 1
            for other in range(first, count):
                if keys[other] >= wanted + size:
                    break
                tap = line * size + keys[other] - wanted
                table[tap, order[place]] = order[other]
                table[len(table) - 1 - tap, order[other]] = order[place]


def fill_table(table: Tensor, keys: Tensor, order: Tensor, x_step: int, y_step: int, size: int) -> None:
    """See `find_taps`. `keys` are sorted and distinct, and `order` has their rows."""
    lines = size * size // 2 + 1
    grain = 1 if len(keys) > _MOST_ROWS else lines
    _match_lines.parallel(lines, grain, table.fill_(-1), keys, order, x_step, y_step, size)


@routine
def _list_pairs(taps: ndarray, first: int, stop: int, sources: ndarray, targets: ndarray) -> int:
    """The occupied pairs of one tap among a range of targets, and how many there are."""
    count = np.uint64(0)
    for target in range(np.uint64(first), np.uint64(stop)):
        sources[count], targets[count] = taps[target], target
        count += np.uint64(taps[target] >= 0)
    return int(np.int64(count))


@helper
def _move(
    source: ndarray, row: int, column: int, out: ndarray, out_row: int, start: int, width: int, add: bool
) -> None:
    """`out[out_row, start:][:width] (+)= source[row, column:][:width]`."""
    wide, narrow = width - width % 16, width - width % 4
    for step in range(0, wide, 16):
        values = load(source, row, column + step, 16)
        store(out, out_row, start + step, values + load(out, out_row, start + step, 16) if add else values)
    for step in range(wide, narrow, 4):
        few = load(source, row, column + step, 4)
        store(out, out_row, start + step, few + load(out, out_row, start + step, 4) if add else few)
    for step in range(narrow, width):
        one = load(source, row, column + step, 1)
        store(out, out_row, start + step, one + load(out, out_row, start + step, 1) if add else one)


@routine
def _gather(source: ndarray, rows: ndarray, column: int, width: int, out: ndarray) -> None:
    for place in range(len(rows)):
        _move(source, rows[place], column, out, place, 0, width, False)


@helper
def _prefetch_rows(matrix: ndarray, rows: ndarray, first: int, stop: int, column: int) -> None:
    if column + LANES <= matrix.shape[1]:
        for place in range(first, stop):
            prefetch(matrix, rows[place], column, LANES)


@routine
def _pack(weight: ndarray, tap: int, taps: int, column: int, width: int, is_backward: bool, panels: ndarray) -> None:
    """One tap's weights for `width` columns of the result, as `(depth, LANES)` panels one above the other."""
    inputs = weight.shape[1] // taps
    depth = len(weight) if is_backward else inputs
    for first in range(0, width, LANES):
        panel, lanes = panels[first // LANES * depth :], min(LANES, width - first)
        if is_backward:
            for row in range(depth):
                _move(weight, row, (taps - 1 - tap) * inputs + column + first, panel, row, 0, lanes, False)
        else:
            transpose(weight[column + first :, tap * inputs :], lanes, depth, panel)


@Kernel
def _convolve(
    start: int,
    stop: int,
    x: ndarray,
    table: ndarray,
    weight: ndarray,
    bias: ndarray,
    out: ndarray,
    rows: int,
    columns: int,
    is_backward: bool,
) -> None:
    """A task is `rows` by `columns` of `out`. `weight` is `(outputs, taps * inputs)`, and `bias` has one row."""
    depth, zeros = x.shape[1], full(x, LANES, 0)
    groups, most_panels = -(-out.shape[1] // columns), -(-min(out.shape[1], columns) // LANES)
    sources, targets = np.empty(rows, np.int32), np.empty(rows, np.int32)
    panels = aligned_empty(most_panels * depth, LANES, x.dtype)
    gathered, products = aligned_empty(_PAIRS, depth + _SKEW, x.dtype), aligned_empty(_PAIRS, LANES, x.dtype)
    for row in range(len(panels)):  # Spare lanes are never read back, but subnormal rubbish in them would be slow.
        store(panels, row, 0, zeros)
    for task in range(start, stop):
        first, column = task // groups * rows, task % groups * columns
        last, width = min(first + rows, len(out)), min(columns, out.shape[1] - column)
        for row in range(first, last):
            _move(bias, 0, column, out, row, column, width, False)
        for tap in range(len(table)):
            count = _list_pairs(table[tap], first, last, sources, targets)
            if count:
                _pack(weight, tap, len(table), column, width, is_backward, panels)
            for done in range(0, count, _PAIRS):
                pairs = min(_PAIRS, count - done)
                _gather(x, sources[done : done + pairs], 0, depth, gathered)
                for part in range(0, width, LANES):
                    _prefetch_rows(out, targets, done, done + pairs, column + part)
                    _prefetch_rows(x, sources, done + pairs, min(done + 2 * pairs, count), part)
                    multiply(zeros, gathered, pairs, depth, panels[part // LANES * depth :], 0, products, False)
                    lanes = min(LANES, width - part)
                    for pair in range(pairs):
                        _move(products, pair, 0, out, targets[done + pair], column + part, lanes, True)


@Kernel
def _sum_outer_products(
    start: int, stop: int, x: ndarray, table: ndarray, grad_out: ndarray, sums: ndarray, rows: int
) -> None:
    """A task is a square of one tap's gradient, over `rows` voxels. `sums` is `(splits * outputs, taps * inputs)`."""
    inputs, outputs, zeros = x.shape[1], grad_out.shape[1], full(x, LANES, 0)
    across, down = -(-inputs // _SIDE), -(-outputs // _SIDE)
    sources, targets = np.empty(rows, np.int32), np.empty(rows, np.int32)
    features = aligned_empty(_SUMMED_PAIRS, _SIDE + _SKEW, x.dtype)
    upstream = aligned_empty(_SUMMED_PAIRS, _SIDE + _SKEW, x.dtype)
    square = aligned_empty(_SIDE, _SIDE + _SKEW, x.dtype)
    for task in range(start, stop):
        column, row = task % across * _SIDE, task // across % down * _SIDE
        split, tap = divmod(task // (across * down), len(table))
        width, height = min(_SIDE, inputs - column), min(_SIDE, outputs - row)
        for part in range(0, width, LANES):
            for line in range(height):
                store(square, line, part, zeros)
            for line in range(_SUMMED_PAIRS):
                store(features, line, part, zeros)
        count = _list_pairs(table[tap], split * rows, min((split + 1) * rows, len(x)), sources, targets)
        for done in range(0, count, _SUMMED_PAIRS):
            pairs = min(_SUMMED_PAIRS, count - done)
            _gather(x, sources[done : done + pairs], column, width, features)
            _gather(grad_out, targets[done : done + pairs], row, height, upstream)
            for part in range(0, width, LANES):
                multiply(zeros, upstream.T, height, pairs, features, part, square, True)
        for line in range(height):
            _move(square, line, 0, sums, split * outputs + row + line, tap * inputs + column, width, False)


def serves(operands: Convolution) -> bool:
    """Half types are widened, so that sums keep their digits."""
    return True


def _precise(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32)).contiguous()


def _run(x: Tensor, table: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, is_backward: bool) -> None:
    count, width = out.shape
    if not count:
        return
    columns = max(_CACHED_WEIGHTS // (x.shape[1] * LANES), 1) * LANES
    groups = -(-width // columns)
    tasks = threads.count_tasks(count * groups, _LEAST_ROWS, _MOST_ROWS)
    rows = -(-count // -(-tasks // groups))
    total = out if out.dtype is x.dtype else empty(out.shape, x)
    first_row = x.new_zeros(1, width) if bias is None else _precise(bias)[None]
    arguments = x, table, _precise(weight).flatten(1), first_row, total, rows, columns, is_backward
    _convolve.parallel(-(-count // rows) * groups, 1, *arguments)
    if total is not out:
        out.copy_(total)


def forward(operands: Convolution, results: list[Tensor]) -> None:
    _run(_precise(operands.x), operands.table, operands.weight, operands.bias, results[0], is_backward=False)


def _weight_gradient(x: Tensor, table: Tensor, grad_out: Tensor) -> Tensor:
    count, (outputs, taps, inputs) = len(x), (grad_out.shape[1], len(table), x.shape[1])
    splits = max(min(count // _MOST_ROWS, _MOST_PARTIAL_SUMS // (outputs * taps * inputs)), 1)
    sums = empty((splits, outputs, taps, inputs), x)
    tasks = splits * taps * -(-outputs // _SIDE) * -(-inputs // _SIDE)
    _sum_outer_products.parallel(tasks, 1, x, table, grad_out, sums.view(splits * outputs, -1), -(-count // splits))
    return sums[0] if splits == 1 else sums.sum(0)


def backward(operands: Convolution, saved: Results, grad_results: list[Tensor], wanted: list[str]) -> Gradients:
    """The gradient of `x` is a convolution too, with the taps reversed and the weights transposed."""
    x, table, weight = operands[:3]
    grad_out, grads = _precise(grad_results[0]), {}
    if "x" in wanted:
        grads["x"] = empty(x.shape, x)
        _run(grad_out, table, weight, None, grads["x"], is_backward=True)
    if "weight" in wanted:
        grads["weight"] = _weight_gradient(_precise(x), table, grad_out).to(x.dtype)
    if "bias" in wanted:
        grads["bias"] = grad_out.sum(0).to(x.dtype)
    return grads
