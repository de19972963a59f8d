"""Sums and maxima over short runs of rows, such as a voxel's, in a fixed order and with no atomics."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pointgraph.kernels.cuda import launch
from pointgraph.kernels.cuda.launch import block, packed
from pointgraph.kernels.cuda.tiles import rows_at
from pointgraph.kernels.memory import empty
from pointgraph.kernels.operands import Gradients, Layout, Results, Segments

_MAX_COLUMNS, _CELLS = 128, 256  # Of a program, which is one warp.


@triton.jit(do_not_specialize=["count", "absent"])
def _reduce(
    values,
    ptr,
    order,
    out,
    count,
    absent,
    REDUCE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    SEGMENTS: tl.constexpr,
):
    """For `"argmax"`, the first row that holds each maximum, NaN counting highest, or `absent` if there is none."""
    program, parts = tl.program_id(0).to(tl.int64), (WIDTH + BLOCK - 1) // BLOCK
    segment = (program // parts * SEGMENTS + tl.arange(0, SEGMENTS))[:, None]
    column = (program % parts * BLOCK + tl.arange(0, BLOCK))[None, :]
    first, end = tl.load(ptr + segment, segment < count, 0), tl.load(ptr + segment + 1, segment < count, 0)
    total = tl.zeros([SEGMENTS, BLOCK], tl.float64 if values.dtype.element_ty == tl.float64 else tl.float32)
    winner, done, longest = tl.zeros([SEGMENTS, BLOCK], tl.int64) + absent, 0, tl.max(end - first)
    while done < longest:
        for step in tl.static_range(4):
            live = first + done + step < end
            row = rows_at(order, first + done + step, live)
            value = tl.load(values + row * WIDTH + column, live & (column < WIDTH), 0).to(total.dtype)
            if REDUCE == "argmax":
                wins = live & ((winner == absent) | (value > total) | ((value != value) & (total == total)))
                total, winner = tl.where(wins, value, total), tl.where(wins, row, winner)
            else:
                total += value
        done += 4
    if REDUCE == "mean":
        total /= tl.maximum(end - first, 1).to(total.dtype)
    result = winner if REDUCE == "argmax" else total.to(out.dtype.element_ty)
    tl.store(out + segment * WIDTH + column, result, (segment < count) & (column < WIDTH))


def _launch(values: Tensor, layout: Layout, out: Tensor, reduce: str) -> None:
    (count, width), side = out.shape, min(block(out.shape[1]), _MAX_COLUMNS)
    segments = min(_CELLS // side, 32)
    arguments = packed(values), *layout, out, count, values.shape[0], reduce, width, side, segments
    launch.launch(_reduce, triton.cdiv(count, segments) * triton.cdiv(width, side), values, *arguments, num_warps=1)


def argmax(values: Tensor, layout: Layout) -> Tensor:
    """See `segment_argmax`."""
    _launch(
        values, layout, out := values.new_empty(layout.ptr.shape[0] - 1, values.shape[1], dtype=torch.long), "argmax"
    )
    return out


def allocate(operands: Segments) -> list[Tensor]:
    return [empty((operands.ptr.shape[0] - 1, operands.values.shape[1]), operands.values)]


def forward(operands: Segments, results: list[Tensor]) -> None:
    _launch(operands.values, Layout(operands.ptr, operands.order), results[0], "mean" if operands.averages else "sum")


def backward(operands: Segments, saved: Results, grad_results: list[Tensor], wanted: list[str]) -> Gradients:
    grad = grad_results[0] / operands.ptr.diff().clamp(min=1)[:, None] if operands.averages else grad_results[0]
    return {"values": grad.index_select(0, operands.segment)}
