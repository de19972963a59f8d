"""Sums and maxima over short runs of rows, such as a voxel's, in a fixed order and with no atomics."""

import triton
import triton.language as tl
from torch import Tensor

from pointgraph.kernels.cuda import launch
from pointgraph.kernels.cuda.launch import block, packed
from pointgraph.kernels.cuda.tiles import rows_at
from pointgraph.kernels.operands import Gradients, Results, Segments

SAVED = (1,)
_MAX_COLUMNS, _CELLS = 128, 256  # Of a program, which is one warp.
allocate = Segments.allocate


@triton.jit(do_not_specialize=["count", "absent"])
def _reduce(
    values,
    ptr,
    order,
    out,
    winners,
    count,
    absent,
    REDUCE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    SEGMENTS: tl.constexpr,
):
    """The winner of an empty segment is `absent`."""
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
            if REDUCE == "max":
                wins = live & ((winner == absent) | (value > total) | ((value != value) & (total == total)))
                total, winner = tl.where(wins, value, total), tl.where(wins, row, winner)
            else:
                total += value
        done += 4
    if REDUCE == "mean":
        total /= tl.maximum(end - first, 1).to(total.dtype)
    cells, is_real = segment * WIDTH + column, (segment < count) & (column < WIDTH)
    tl.store(out + cells, total.to(out.dtype.element_ty), is_real)
    if REDUCE == "max":
        tl.store(winners + cells, winner.to(tl.int32), is_real)


def forward(operands: Segments, results: list[Tensor]) -> None:
    values, (count, width) = operands.values, results[0].shape
    side = min(block(width), _MAX_COLUMNS)
    segments = min(_CELLS // side, 32)
    arguments = packed(values), operands.ptr, operands.order, *results, count, values.shape[0], operands.reduce
    programs = -(-count // segments) * -(-width // side)
    launch.launch(_reduce, programs, values, *arguments, width, side, segments, num_warps=1)


def backward(operands: Segments, saved: Results, grad_results: list[Tensor], wanted: list[str]) -> Gradients:
    grad, winners, segment = grad_results[0], saved[0], operands.segment
    if winners is None:
        return {"values": operands.spread(grad)}
    count = segment.shape[0]  # A spare row takes the gradients of empty segments.
    return {"values": grad.new_zeros(count + 1, grad.shape[1]).scatter_(0, winners.long(), grad)[:count]}
