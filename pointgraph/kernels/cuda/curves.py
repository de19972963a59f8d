"""Each cloud's bounding box, and each point's code along a curve through it."""

# Triton unrolls loops that grow tuples, and allows no annotation for them.
# mypy: disable-error-code="assignment, misc"

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pointgraph.kernels.cuda import launch
from pointgraph.kernels.cuda.tiles import INFINITY, rows_at
from pointgraph.kernels.operands import Curve, Layout

_BLOCK, _MAX_SHARES = 1024, 128


class _Shape(NamedTuple):
    dims: int
    stride: int
    levels: int
    steps: int
    swaps_axes: bool
    block: int


@triton.jit(do_not_specialize=["shares"])
def _bounds(pos, ptr, order, out, shares, DIMS: tl.constexpr, STRIDE: tl.constexpr, BLOCK: tl.constexpr):
    """One of a cloud's `shares`: its lowest coordinates, then the negatives of its highest."""
    program = tl.program_id(0).to(tl.int64)
    first, end = tl.load(ptr + program // shares) + program % shares * BLOCK, tl.load(ptr + program // shares + 1)
    for axis in range(DIMS):
        low, high = tl.full([BLOCK], INFINITY, pos.dtype.element_ty), tl.full([BLOCK], -INFINITY, pos.dtype.element_ty)
        start = first
        while start < end:
            place = tl.minimum(start + tl.arange(0, BLOCK), end - 1)
            coordinate = tl.load(pos + rows_at(order, place, place < end) * STRIDE + axis)
            low, high, start = tl.minimum(low, coordinate), tl.maximum(high, coordinate), start + shares * BLOCK
        tl.store(out + program * (2 * DIMS) + axis, tl.min(low))
        tl.store(out + program * (2 * DIMS) + DIMS + axis, -tl.max(high))


@triton.jit(do_not_specialize=["count", "clouds", "cloud_bits"])
def _codes(
    pos, ptr, order, boxes, table, codes, owners, count, clouds, cloud_bits, wall_offset: tl.float64, S: tl.constexpr
):
    """The same arithmetic as `sort_along_curve`, place by place."""
    place = tl.program_id(0).to(tl.int64) * S.block + tl.arange(0, S.block)
    real, cloud = place < count, tl.zeros_like(place)
    step = (tl.zeros([], tl.int64) + 1) << cloud_bits
    while step > 1:  # The last cloud that starts at or before each place.
        step //= 2
        cloud += tl.where(
            tl.load(ptr + cloud + step, cloud + step < clouds, count) <= tl.minimum(place, count - 1), step, 0
        )
    box, row, side = boxes + cloud * (2 * S.dims), rows_at(order, place, real), tl.full([S.block], 0, tl.float64)
    for axis in tl.static_range(tl.constexpr(S.dims)):
        side = tl.maximum(side, -tl.load(box + S.dims + axis) - tl.load(box + axis))
    last_cell, cells = tl.full([], 2 ** (S.steps * S.levels) - 1, tl.int64), ()
    for index in tl.static_range(tl.constexpr(S.dims)):
        source = index ^ (S.swaps_axes and index < 2 and S.dims > 1)
        share = (tl.load(pos + row * S.stride + source, real, 0) - tl.load(box + source)) / tl.where(side == 0, 1, side)
        cell = (share * last_cell.to(tl.float64) + tl.full([], wall_offset, tl.float64)).to(tl.int64)
        cells += (tl.minimum(tl.maximum(cell, 0), last_cell),)
    code, state = tl.zeros_like(place), tl.zeros_like(place)
    for done in range(S.steps):
        for axis in tl.static_range(tl.constexpr(S.dims)):
            state += (cells[axis] >> ((S.steps - 1 - done) * S.levels) & (2**S.levels - 1)) << (axis * S.levels)
        state = tl.load(table + state)
        digits = state & (2 ** (S.levels * S.dims) - 1)
        code, state = code << (S.levels * S.dims) | digits, state - digits
    if owners is None:
        code = code >> cloud_bits | cloud << (63 - cloud_bits)
    else:
        tl.store(owners + place, cloud.to(tl.int32), real)
    tl.store(codes + place, code, real)


def bounds(pos: Tensor, layout: Layout) -> Tensor:
    """`(B, 2 D)`: each cloud's lowest coordinates, then the negatives of its highest. `pos` has adjacent columns."""
    (count, dims), clouds = pos.shape, layout.ptr.shape[0] - 1
    shares = min(count // max(clouds, 1) // _BLOCK + 1, _MAX_SHARES)
    out = pos.new_empty(clouds, shares, 2 * dims)
    launch.launch(_bounds, clouds * shares, pos, pos, *layout, out, shares, dims, pos.stride(0), _BLOCK)
    return out.amin(1) if shares > 1 else out[:, 0]


def sort(pos: Tensor, layout: Layout, curve: Curve, exact: bool) -> Tensor:
    """See `sort_along_curve`. Unless it has to be `exact`, codes make room for their cloud, to save a sort."""
    return _sort_in_boxes(pos, layout, bounds(pos, layout), curve, exact)


def sort_cells(cells: Tensor, layout: Layout, curve: Curve) -> Tensor:
    """The same for integers, which are the curve's own cells."""
    pos, dims = cells.double().contiguous(), cells.shape[1]
    boxes = pos.new_zeros(layout.ptr.shape[0] - 1, 2 * dims)
    boxes[:, dims:] = 1 - 2 ** (curve.steps * curve.levels)
    return _sort_in_boxes(pos, layout, boxes, curve, exact=True)


def _sort_in_boxes(pos: Tensor, layout: Layout, boxes: Tensor, curve: Curve, exact: bool) -> Tensor:
    (count, dims), clouds = pos.shape, layout.ptr.shape[0] - 1
    codes = layout.ptr.new_empty(count)
    owners = codes.new_empty(count, dtype=torch.int32) if exact and clouds > 1 else None
    shape = _Shape(dims, pos.stride(0), curve.levels, curve.steps, curve.swaps_axes, 256)
    arguments = pos, *layout, boxes, curve.table, codes, owners, count, clouds, (clouds - 1).bit_length()
    launch.launch(
        _codes, triton.cdiv(count, shape.block), pos, *arguments, curve.wall_offset, shape, enable_fp_fusion=False
    )
    places = codes.argsort(stable=True)
    return layout.rows_at(places if owners is None else places[owners[places].argsort(stable=True)])
