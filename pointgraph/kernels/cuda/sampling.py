"""Farthest points with one program for each cloud, which stays in its registers."""

# Triton unrolls loops that grow tuples, and allows no annotation for them.
# mypy: disable-error-code="assignment, misc"

import triton
import triton.language as tl
from torch import Tensor

from pointgraph.kernels.cuda import launch
from pointgraph.kernels.cuda.launch import block
from pointgraph.kernels.cuda.tiles import INFINITY, rows_at
from pointgraph.kernels.operands import Sampling

_MAX_NUMBERS, _MAX_DIMS = 2**15, 8  # A program holds each point's coordinates and its gap to the samples.


@triton.jit
def _farthest(pos, ptr, order, starts, counts, ends, out, DIMS: tl.constexpr, BLOCK: tl.constexpr):
    cloud, lane = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    first, end = tl.load(ptr + cloud), tl.load(ends + cloud)
    real, points = lane < tl.load(ptr + cloud + 1) - first, ()
    rows = rows_at(order, first + lane, real)
    for axis in tl.static_range(DIMS):
        points += (tl.load(pos + rows * DIMS + axis, real, 0),)
    gaps, slot = tl.where(real, INFINITY, -1).to(tl.float64), end - tl.load(counts + cloud)
    chosen = tl.load(starts + cloud).to(tl.int32)
    while slot < end:
        row, distance = rows_at(order, first + chosen, slot < end), tl.zeros([BLOCK], tl.float64)
        tl.store(out + slot, row)
        for axis in tl.static_range(DIMS):
            gap = points[axis] - tl.load(pos + row * DIMS + axis)
            distance += gap * gap
        gaps = tl.where(lane == chosen, -1, tl.minimum(gaps, distance))  # So that duplicates never repeat a row.
        chosen, slot = tl.argmax(gaps, 0, tie_break_left=True), slot + 1


def farthest_points(request: Sampling) -> Tensor | None:
    """The rows, or `None` if a cloud is too large for a program."""
    points, side = request.points, block(request.longest, 256)
    if side * (points.shape[1] + 1) > _MAX_NUMBERS or points.shape[1] > _MAX_DIMS:
        return None
    out, counts = request.counts.new_empty(request.total), request.counts.contiguous()
    arguments = points, *request.layout, request.starts, counts, counts.cumsum(0), out, points.shape[1], side
    launch.launch(_farthest, len(counts), points, *arguments, num_warps=min(side // 256, 8), enable_fp_fusion=False)
    return out
