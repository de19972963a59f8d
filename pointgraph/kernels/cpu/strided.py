"""Convolution whose kernel is its stride, and its inverse: sort a run of voxels by tap, then gather and multiply.

A task owns a run of coarser voxels, and so the finer ones in them. The bits depend on neither threads nor other clouds.
"""

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from pointgraph.kernels.cpu.convolution import _PAIRS, _SKEW, _gather, _move, _pack, _precise, _prefetch_rows
from pointgraph.kernels.cpu.products import LANES, aligned_empty, multiply
from pointgraph.kernels.cpu.runtime import threads
from pointgraph.kernels.cpu.runtime.jit import Kernel, routine
from pointgraph.kernels.cpu.runtime.simd import full, load, store
from pointgraph.kernels.memory import empty
from pointgraph.kernels.operands import Gradients, Results
from pointgraph.kernels.strided_operands import StridedConvolution

_MOST_ROWS, _LEAST_ROWS = 2048, 128  # Coarser voxels in a task, which rearranges all of the weights once.
allocate = StridedConvolution.allocate


@routine
def _sort_by_tap(rows: ndarray, tap: ndarray, parent: ndarray, ends: ndarray, fine: ndarray, coarse: ndarray) -> None:
    """A counting sort of `rows` into `fine`, and of their parents into `coarse`. Tap `t` ends at `ends[t]`."""
    for each in range(len(ends)):
        ends[each] = 0
    for row in rows:
        ends[tap[row] + 1] += 1
    for each in range(1, len(ends)):
        ends[each] += ends[each - 1]
    for row in rows:
        place = ends[tap[row]]
        fine[place], coarse[place] = row, parent[row]
        ends[tap[row]] += 1


@Kernel
def _convolve(
    start: int,
    stop: int,
    x: ndarray,
    weight: ndarray,
    bias: ndarray,
    tap: ndarray,
    parent: ndarray,
    ptr: ndarray,
    order: ndarray,
    out: ndarray,
    rows: int,
    taps: int,
    is_upward: bool,
    is_backward: bool,
) -> None:
    """`out` has the finer voxels if it `is_upward`. `weight` is `(outputs, taps * inputs)`, and `bias` has one row."""
    depth, width, zeros = x.shape[1], out.shape[1], full(x, LANES, 0)
    panels, ends = aligned_empty(-(-width // LANES) * depth, LANES, x.dtype), np.empty(taps + 1, np.int64)
    gathered, products = aligned_empty(_PAIRS, depth + _SKEW, x.dtype), aligned_empty(_PAIRS, LANES, x.dtype)
    for row in range(len(panels)):  # Spare lanes are never read back, but subnormal rubbish in them would be slow.
        store(panels, row, 0, zeros)
    for task in range(start, stop):
        first, last = task * rows, min((task + 1) * rows, len(ptr) - 1)
        members = order[ptr[first] : ptr[last]]
        fine, coarse = np.empty(len(members), np.int64), np.empty(len(members), np.int64)
        _sort_by_tap(members, tap, parent, ends, fine, coarse)
        sources, targets = (coarse, fine) if is_upward else (fine, coarse)
        for row in range(first, first if is_upward else last):
            _move(bias, 0, 0, out, row, 0, width, False)
        for each in range(taps):
            begin, end = ends[each - 1] if each else 0, ends[each]
            if begin < end:  # `_pack` mirrors the taps in a backward pass, which only a submanifold needs.
                _pack(weight, taps - 1 - each if is_backward else each, taps, 0, width, is_backward, panels)
            for done in range(begin, end, _PAIRS):
                pairs = min(_PAIRS, end - done)
                _gather(x, sources[done : done + pairs], 0, depth, gathered)
                for column in range(0, width, LANES):
                    _prefetch_rows(out, targets, done, done + pairs, column)
                    _prefetch_rows(x, sources, done + pairs, min(done + 2 * pairs, len(sources)), column)
                    multiply(zeros, gathered, pairs, depth, panels[column // LANES * depth :], 0, products, False)
                    lanes = min(LANES, width - column)
                    if is_upward and lanes == LANES:
                        shift = load(bias, 0, column, LANES)
                        for pair in range(pairs):
                            store(out, targets[done + pair], column, load(products, pair, 0, LANES) + shift)
                        continue
                    for pair in range(pairs):
                        if is_upward:
                            _move(bias, 0, column, products, pair, 0, lanes, True)
                        _move(products, pair, 0, out, targets[done + pair], column, lanes, not is_upward)


def _run(operands: StridedConvolution, x: Tensor, bias: Tensor | None, out: Tensor, is_backward: bool) -> None:
    if not (count := len(operands.ptr) - 1):
        return
    rows = -(-count // threads.count_tasks(count, _LEAST_ROWS, _MOST_ROWS))
    total = out if out.dtype is x.dtype else empty(out.shape, x)
    first_row = x.new_zeros(1, out.shape[1]) if bias is None else _precise(bias)[None]
    weight, taps = _precise(operands.weight).flatten(1), operands.weight.shape[1]
    indices = operands.tap, operands.parent, operands.ptr, operands.order
    direction = operands.is_inverse != is_backward, is_backward
    _convolve.parallel(-(-count // rows), 1, x, weight, first_row, *indices, total, rows, taps, *direction)
    if total is not out:
        out.copy_(total)


def forward(operands: StridedConvolution, results: list[Tensor]) -> None:
    _run(operands, _precise(operands.x), operands.bias, results[0], is_backward=False)


def _weight_gradient(operands: StridedConvolution, x: Tensor, grad_out: Tensor) -> Tensor:
    """One matmul for each tap, on the voxels under it."""
    outputs, taps, inputs = operands.weight.shape
    fine, counts = operands.tap.argsort(stable=True), operands.tap.bincount(minlength=taps).tolist()
    sides = fine.split(counts), operands.parent.index_select(0, fine).split(counts)
    grad = x.new_empty(taps, outputs, inputs)
    for own, sources, targets in zip(grad, *(sides[::-1] if operands.is_inverse else sides), strict=True):
        torch.mm(grad_out.index_select(0, targets).t(), x.index_select(0, sources), out=own)
    return grad.transpose(0, 1).contiguous()


def backward(operands: StridedConvolution, saved: Results, grad_results: list[Tensor], wanted: list[str]) -> Gradients:
    """The gradient of `x` is the convolution in the other direction, with the weights transposed."""
    x, grad_out, grads = operands.x, _precise(grad_results[0]), {}
    if "x" in wanted:
        grads["x"] = empty(x.shape, x)
        _run(operands, grad_out, None, grads["x"], is_backward=True)
    if "weight" in wanted:
        grads["weight"] = _weight_gradient(operands, _precise(x), grad_out).to(x.dtype)
    if "bias" in wanted:
        grads["bias"] = grad_out.sum(0).to(x.dtype)
    return grads
