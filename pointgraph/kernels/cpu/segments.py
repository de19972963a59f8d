"""Sums and maxima over runs of rows, such as a voxel's, in a fixed order."""

import numpy as np
from numpy import ndarray
from torch import Tensor

from pointgraph.kernels.cpu.runtime.jit import Kernel
from pointgraph.kernels.memory import empty, in_memory
from pointgraph.kernels.operands import Gradients, Results, Segments, precise_dtype

SAVED = (1,)
_CELLS_PER_TASK = 2**16
allocate = Segments.allocate


@Kernel
def _max(
    start: int, stop: int, ptr: ndarray, order: ndarray | None, values: ndarray, out: ndarray, rows: ndarray
) -> None:
    columns = range(np.uint64(values.shape[1]))
    highest, winners = np.empty(values.shape[1], values.dtype), np.empty(values.shape[1], np.int32)
    for segment in range(np.uint64(start), np.uint64(stop)):
        first, end = ptr[segment], ptr[segment + np.uint64(1)]
        first_row = len(values) if first == end else (first if order is None else order[first])
        for column in columns:
            highest[column], winners[column] = 0 if first == end else -np.inf, first_row
        for place in range(first, end):
            row = place if order is None else order[place]
            for column in columns:
                value, held = values[np.uint64(row), column], highest[column]
                wins = (not value <= held) & (held == held)
                highest[column] = value if wins else held
                winners[column] = np.int32(row) if wins else winners[column]
        for column in columns:
            out[segment, column], rows[segment, column] = highest[column], winners[column]


@Kernel
def _max_backward(
    start: int, stop: int, ptr: ndarray, order: ndarray | None, grad: ndarray, out: ndarray, winners: ndarray
) -> None:
    for segment in range(np.uint64(start), np.uint64(stop)):
        for place in range(ptr[segment], ptr[segment + np.uint64(1)]):
            row = place if order is None else order[place]
            for column in range(np.uint64(grad.shape[1])):
                value = grad[segment, column]
                out[np.uint64(row), column] = value if winners[segment, column] == row else 0


@Kernel
def _sum(
    start: int, stop: int, ptr: ndarray, order: ndarray | None, values: ndarray, out: ndarray, averages: bool
) -> None:
    columns = range(np.uint64(values.shape[1]))
    for segment in range(np.uint64(start), np.uint64(stop)):
        first, end = ptr[segment], ptr[segment + np.uint64(1)]
        for column in columns:
            out[segment, column] = 0
        for place in range(first, end):
            row = np.uint64(place if order is None else order[place])
            for column in columns:
                out[segment, column] += values[row, column]
        if averages and end - first > 1:
            size = values.dtype.type(end - first)
            for column in columns:
                out[segment, column] /= size


def _launch(kernel: Kernel, operands: Segments, source: Tensor, out: Tensor, last: Tensor | bool) -> None:
    """Fill `out` from `source`, in float32 at least."""
    count, source = len(operands.ptr) - 1, in_memory(source).to(precise_dtype(source)).contiguous()
    wide = out if out.dtype == source.dtype else empty(out.shape, out, source.dtype)
    grain = 1 + _CELLS_PER_TASK * count // (source.numel() + out.numel() + 1)
    kernel.parallel(count, grain, operands.ptr, operands.order, source, wide, last)
    if wide is not out:
        out.copy_(wide)


def forward(operands: Segments, results: list[Tensor]) -> None:
    out, winners = results
    if operands.reduce == "max":
        _launch(_max, operands, operands.values, out, winners)
    else:
        _launch(_sum, operands, operands.values, out, operands.reduce == "mean")


def backward(operands: Segments, saved: Results, grad_results: list[Tensor], wanted: list[str]) -> Gradients:
    if (winners := saved[0]) is None:
        return {"values": operands.spread(grad_results[0])}
    grad_values = empty(operands.values.shape, operands.values)
    _launch(_max_backward, operands, grad_results[0], grad_values, winners.contiguous())
    return {"values": grad_values}
