"""Sums and maxima over runs of rows, such as a voxel's, in a fixed order."""

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from pointgraph.kernels.cpu.runtime.jit import Kernel
from pointgraph.kernels.memory import empty, in_memory
from pointgraph.kernels.operands import Gradients, Layout, Results, Segments, precise_dtype

_CELLS_PER_TASK = 2**16


@Kernel
def _argmax(start: int, stop: int, values: ndarray, ptr: ndarray, order: ndarray | None, out: ndarray) -> None:
    columns = range(np.uint64(values.shape[1]))
    highest, winners = np.empty(values.shape[1], values.dtype), np.empty(values.shape[1], np.int32)
    for segment in range(np.uint64(start), np.uint64(stop)):
        first, end = ptr[segment], ptr[segment + np.uint64(1)]
        first_row = len(values) if first == end else (first if order is None else order[first])
        for column in columns:
            highest[column], winners[column] = -np.inf, first_row
        for place in range(first, end):
            row = place if order is None else order[place]
            for column in columns:
                value, held = values[np.uint64(row), column], highest[column]
                wins = (not value <= held) & (held == held)
                highest[column] = value if wins else held
                winners[column] = np.int32(row) if wins else winners[column]
        for column in columns:
            out[segment, column] = winners[column]


@Kernel
def _sum(
    start: int, stop: int, values: ndarray, ptr: ndarray, order: ndarray | None, out: ndarray, averages: bool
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


def _launch(kernel: Kernel, values: Tensor, layout: Layout, out: Tensor, *options: bool) -> None:
    wide = in_memory(values).to(precise_dtype(values)).contiguous()
    grain = 1 + _CELLS_PER_TASK * len(out) // (values.numel() + out.numel() + 1)
    kernel.parallel(len(out), grain, wide, *layout, out, *options)


def argmax(values: Tensor, layout: Layout) -> Tensor:
    """See `segment_argmax`."""
    out = empty((len(layout.ptr) - 1, values.shape[1]), values, torch.long)
    _launch(_argmax, values, layout, out)
    return out


def allocate(operands: Segments) -> list[Tensor]:
    return [empty((operands.ptr.shape[0] - 1, operands.values.shape[1]), operands.values)]


def forward(operands: Segments, results: list[Tensor]) -> None:
    (out,) = results
    wide = out if out.dtype == precise_dtype(out) else empty(out.shape, out, precise_dtype(out))
    _launch(_sum, operands.values, Layout(operands.ptr, operands.order), wide, operands.averages)
    if wide is not out:
        out.copy_(wide)


def backward(operands: Segments, saved: Results, grad_results: list[Tensor], wanted: list[str]) -> Gradients:
    grad = grad_results[0] / operands.ptr.diff().clamp(min=1)[:, None] if operands.averages else grad_results[0]
    return {"values": grad.index_select(0, operands.segment)}
