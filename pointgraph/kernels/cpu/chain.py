"""A whole chain of per-token steps in one float32 kernel, a tile of tokens at a time, and its gradient.

The chain is a table that the kernel reads, so one compiled kernel serves every chain of every width. The table holds
addresses, so callers vouch for the tensors' types and shapes.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numba import carray
from torch import Tensor

from pointgraph.kernels.cpu.products import LANES, aligned_empty, multiply, transpose
from pointgraph.kernels.cpu.runtime import threads
from pointgraph.kernels.cpu.runtime.jit import Kernel, helper, routine
from pointgraph.kernels.cpu.runtime.simd import full, load, pointer, store, sum_runs
from pointgraph.kernels.cpu.steps import (
    DROP,
    KINDS,
    LINEAR,
    NORM,
    TILE,
    activate,
    drop,
    normalise,
    normalise_backward,
    scale,
)
from pointgraph.kernels.memory import empty

_STEP = np.dtype(
    [("kind", "i8"), ("inputs", "i8"), ("outputs", "i8"), ("number", "f8"), ("weight", "i8"), ("bias", "i8")]
)
"""An absent tensor has address 0. A norm's `number` is its epsilon. Dropout's is its factor, its `weight` is its mask,
and its `inputs` are the mask's columns."""

_LEAST_WORK, _USUAL_WORK = 2**19, 2**25  # Of a task, in multiply-adds.
_MAX_SUMS, _ROWS_PER_SUM = 32, 1024  # Each backward task has to clear its own sums of the weights' gradients.


@helper
def _matrix(address: Any, rows: Any, columns: Any) -> Any:
    return carray(pointer(address, np.float32(0)), (rows if address else 0, columns))


@helper
def _padded(width: Any) -> Any:
    return (width + TILE - 1) // TILE * TILE


@helper
def _layout(chain: Any, width: Any) -> Any:
    """The row of the tape where each step's input starts, then the last result, then the end; and the most channels."""
    places, widest = np.zeros(len(chain) + 2, np.int64), width
    places[1] = _padded(width)
    for index, step in enumerate(chain):
        places[index + 2], widest = places[index + 1] + _padded(step.outputs + 1), max(widest, step.outputs)
    return places, _padded(widest + 1)


@routine
def _product(left: Any, rows: Any, depth: Any, right: Any, columns: Any, out: Any, add: Any) -> None:
    for column in range(0, columns, LANES):
        multiply(full(out, LANES, 0), left, rows, depth, right, column, out, add)


@routine
def _read(addresses: Any, width: Any, first: Any, used: Any, tile: Any) -> None:
    """Fill `tile` with `used` rows of matrices that lie side by side."""
    for piece, address in enumerate(addresses):
        transpose(_matrix(address, first + used, width)[first:], used, width, tile[piece * width :])


@routine
def _write(tile: Any, first: Any, used: Any, addend: Any, addresses: Any, width: Any) -> None:
    for piece, address in enumerate(addresses):
        out = _matrix(address, first + used, width)[first:]
        transpose(tile[piece * width :], width, used, out)
        if addend:
            total, extra = out.reshape(-1), _matrix(addend, first + used, width)[first:].reshape(-1)
            for i in range(np.uint64(len(total))):
                total[i] += extra[i]


@routine
def _advance(step: Any, first: Any, used: Any, source: Any, out: Any, memo: Any, learns: Any) -> None:
    width = step.outputs
    bias = _matrix(step.bias, 1, width)
    if step.kind == LINEAR:
        for channel in range(width if step.bias else 0):
            store(out, channel, 0, full(out, TILE, bias[0, channel]))
        _product(_matrix(step.weight, width, step.inputs), width, step.inputs, source, TILE, out, step.bias != 0)
    elif step.kind == NORM:
        normalise(_matrix(step.weight, 1, width), bias, step.number, source[:width], out, memo)
    elif step.kind == DROP:
        keep = carray(pointer(step.weight, np.uint8(0)), (first + used, step.inputs))
        drop(keep[first:], np.float32(step.number), source[:width], out, memo)
    else:
        activate(step.kind, source[:width], out, memo, learns)


@Kernel
def _forward(start: int, stop: int, chain: Any, ends: Any, width: int) -> None:
    """`ends` holds the addresses of the residual, the input and each piece of the output."""
    _, widest = _layout(chain, width)
    scratch = aligned_empty(3 * widest, TILE, np.float32)
    source, out, memo = scratch[:widest], scratch[widest : 2 * widest], scratch[2 * widest :]
    source[:width].fill(0)  # Spare lanes are never written out, but leftover subnormal numbers would be slow.
    for first in range(start, stop, TILE):
        used = min(TILE, stop - first)
        _read(ends[1:2], width, first, used, source)
        for step in chain:
            _advance(step, first, used, source, out, memo, False)
            source, out = out, source
        _write(source, first, used, ends[0], ends[2:], chain[-1].outputs // (len(ends) - 2))


@helper
def _sums_shape(step: Any) -> Any:
    """A step's sums have a row for each output: its weights' gradients, then its bias's, lane by lane."""
    columns = _padded(step.inputs) if step.kind == LINEAR else TILE
    return (_padded(step.outputs) if step.kind in (LINEAR, NORM) else 0), columns + TILE


@Kernel
def _sum_places(chain: Any, places: Any) -> int:
    places[0] = 0
    for index, step in enumerate(chain):
        rows, columns = _sums_shape(step)
        places[index + 1] = places[index] + rows * columns
    return places[-1]


@helper
def _retreat(
    step: Any, wanted: Any, used: Any, source: Any, memo: Any, grad: Any, out: Any, sums: Any, rows: Any
) -> None:
    """Fill `out` with the gradient of the step's input, and add to its `sums`."""
    width, lanes = step.outputs, sums.shape[1] - TILE
    for channel in range(width if wanted[1] else 0):
        store(sums, channel, lanes, load(sums, channel, lanes, TILE) + load(grad, channel, 0, TILE))
    if step.kind == LINEAR:
        if wanted[0]:
            transpose(source, step.inputs, used, rows)
            _product(grad, width, used, rows, step.inputs, sums, True)
        _product(_matrix(step.weight, width, step.inputs).T, step.inputs, width, grad, TILE, out, False)
    elif step.kind == NORM:
        normalise_backward(_matrix(step.weight, 1, width), grad[:width], memo, out, sums)
    else:
        scale(grad[:width], memo, out)


@Kernel
def _backward(
    start: int, stop: int, chain: Any, ends: Any, width: int, grads: Any, sums: Any, sum_places: Any, grain: int
) -> None:  # fmt: skip
    """`ends` holds the addresses of an addend, the input, its gradient and each piece of the output's gradient."""
    places, widest = _layout(chain, width)
    own = sums[start // grain]
    own.fill(0)
    scratch = aligned_empty(2 * places[-1] + 3 * widest, TILE, np.float32)
    tape, memos, rest = scratch[: places[-1]], scratch[places[-1] : 2 * places[-1]], scratch[2 * places[-1] :]
    grad, out, rows = rest[:widest], rest[widest : 2 * widest], rest[2 * widest :].reshape((TILE, widest))
    rows.fill(0)  # Its spare columns are multiplied too, and leftover subnormal numbers would be slow.
    for first in range(start, stop, TILE):
        used = min(TILE, stop - first)
        _read(ends[1:2], width, first, used, tape)
        _read(ends[3:], chain[-1].outputs // (len(ends) - 3), first, used, grad)
        for lane in range(used, TILE):  # Spare lanes repeat a real token, which is harmless, and get no gradient.
            for channel in range(width):
                tape[channel, lane] = tape[channel, 0]
            for channel in range(chain[-1].outputs):
                grad[channel, lane] = 0
        last = len(chain) - 1  # Nothing reads the result of a final linear step, or of the dropout after it.
        while last and chain[last].kind == DROP:
            last -= 1
        for index, step in enumerate(chain):
            if index != last or step.kind != LINEAR:
                here, after = places[index], places[index + 1]
                _advance(step, first, used, tape[here:], tape[after:], memos[after:], True)
        for index in range(len(chain) - 1, -1, -1):
            step, memo = chain[index], memos[places[index + 1] :]
            totals = own[sum_places[index] : sum_places[index + 1]].reshape(_sums_shape(step))
            _retreat(step, grads[index], used, tape[places[index] :], memo, grad, out, totals, rows)
            grad, out = out, grad
        _write(grad, first, used, ends[0], ends[2:3], width)


@Kernel
def _collect(chain: Any, grads: Any, sums: Any, places: Any) -> None:
    """Add up the tasks' sums, in order, into the parameters' gradients."""
    for task in range(1, len(sums)):
        for place in range(0, sums.shape[1], TILE):
            store(sums, 0, place, load(sums, 0, place, TILE) + load(sums, task, place, TILE))
    for index, step in enumerate(chain):
        totals = sums[0][places[index] : places[index + 1]].reshape(_sums_shape(step))
        weight = _matrix(grads[index, 0], step.outputs, step.inputs if step.kind == LINEAR else 1)
        bias = _matrix(grads[index, 1], step.outputs, 1)
        for channel in range(len(weight)):
            if step.kind == NORM:
                store(totals, channel, 0, sum_runs(load(totals, channel, 0, TILE), 1))
            for column in range(np.uint64(weight.shape[1])):
                weight[channel, column] = totals[channel, column]
        for channel in range(len(bias)):
            store(bias, channel, 0, sum_runs(load(totals, channel, totals.shape[1] - TILE, TILE), 1))


def _addresses(tensors: Sequence[Tensor | None], copies: list[Tensor]) -> list[int]:
    """Strided tensors are copied. The caller keeps `copies` until its kernel is done."""
    addresses = []
    for tensor in tensors:
        if tensor is not None and not (tensor.is_contiguous() and tensor.data_ptr()):  # Autograd's zeros have none.
            copies.append(tensor := tensor.clone(memory_format=torch.contiguous_format))
        addresses.append(0 if tensor is None else tensor.data_ptr())
    return addresses


def _table(steps: Sequence[Any], addresses: list[int]) -> np.ndarray:
    pairs = zip(steps, addresses[::2], addresses[1::2], strict=True)
    return np.array([(KINDS[step.kind], step.inputs, step.outputs, step.number, *pair) for step, *pair in pairs], _STEP)


def _grain(steps: Sequence[Any], rows: int, passes: int, most_tasks: int) -> int:
    """Whole tiles for each task."""
    work = passes * rows * sum([step.work + 8 * step.outputs for step in steps])
    return -(-rows // (threads.count_tasks(work, _LEAST_WORK, max(_USUAL_WORK, work // most_tasks)) * TILE)) * TILE


def forward(
    steps: Sequence[Any], tensors: Sequence[Tensor | None], x: Tensor, residual: Tensor | None, outs: Sequence[Tensor]
) -> None:
    """Fill `outs`, side by side, with `residual + steps(x)`. `tensors` are each step's weight and bias."""
    copies: list[Tensor] = []
    (rows, width), addresses = x.shape, _addresses([*tensors, residual, x, *outs], copies)
    chain, ends = _table(steps, addresses[: len(tensors)]), np.array(addresses[len(tensors) :])
    _forward.parallel(rows, _grain(steps, rows, 1, rows), chain, ends, width)


def backward(
    steps: Sequence[Any], tensors: Sequence[Tensor | None], x: Tensor, upstream: Sequence[Tensor], adds_input: bool,
    grad_x: Tensor, grads: Sequence[Tensor | None],
) -> None:  # fmt: skip
    """Fill `grad_x`, and those of `grads`, one for each of `tensors`, that are not `None`."""
    copies: list[Tensor] = []
    (rows, width), chain = x.shape, _table(steps, _addresses(tensors, copies))
    targets = np.array(_addresses(grads, copies)).reshape(-1, 2)
    grain = _grain(steps, rows, 3, min(rows // _ROWS_PER_SUM + 1, _MAX_SUMS))
    places = np.empty(len(chain) + 1, np.int64)
    sums = empty((-(-rows // grain), _sum_places(chain, places)), torch.float32).numpy()
    ends = np.array(_addresses([None, x, grad_x, *upstream], copies))
    ends[0] = ends[3] if adds_input else 0
    _backward.parallel(rows, grain, chain, ends, width, targets, sums, places, grain)
    _collect(chain, targets, sums, places)
