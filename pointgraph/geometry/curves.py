"""Space-filling curves."""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pointgraph import kernels
from pointgraph.geometry.points import check_and_read, cloud_extremes, read_points, widest
from pointgraph.inputs.clouds import Clouds, Layout
from pointgraph.kernels.errors import KernelError
from pointgraph.kernels.operands import Curve
from pointgraph.runtime.operators import index_operator

ORDERS = ("hilbert", "z", "hilbert-trans", "z-trans")
_MAX_DIMS = 6
_CELL_BITS = 21  # Of each of three axes, in a 63-bit code.
MAX_CELL = 2**_CELL_BITS - 2
"""The highest cell that `sort_cells` takes. Its cube may have to hold one more."""
# Scans are stored on round grids. Cell walls are kept off them, so that rounding cannot move a point across one.
_WALL_OFFSET = 0.381966


def check_order(order: str) -> str:
    """Return `order`, which must name a curve."""
    if order not in ORDERS:
        raise ValueError(f"`order` must be one of {ORDERS}, got {order!r}")
    return order


def curve_order(pos: Tensor, batch: Tensor | None = None, order: str = "hilbert") -> Tensor:
    """Sort points by cloud, then along a curve through their own cloud's bounding cube.

    Args:
        pos: `(N, D)` coordinates, with D at most 6.
        batch: `(N,)` cloud ids, in any order.
        order: `"hilbert"` or `"z"`. With `"-trans"` appended, the first two axes are swapped.

    Returns:
        `(N,)` the row at each place. Points in one cell (a 2**21-th of the cube's side, in 3D) keep their order.

    Example:
        >>> curve_order(torch.tensor([[3.0], [1.0], [2.0]])).tolist()
        [1, 2, 0]
    """
    pos, clouds = read_points(pos, batch)
    return curve_rows(pos, *clouds.layout, curve=check_order(order))[0]


@index_operator(lambda pos, *_, **__: [pos.new_empty(pos.shape[0], dtype=torch.long)])
def curve_rows(
    pos: Tensor, ptr: Tensor, order: Tensor | None, highest: Tensor | None = None, *, curve: str
) -> list[Tensor]:
    """`curve_order` for clouds with this layout; or, given each row's `highest`, `sort_cells`."""
    if highest is not None:
        return [sort_cells(pos, highest, Layout(ptr, order), curve)]
    check_and_read({"pos": (pos := widest(pos))})
    return [sort_along_curve(pos, Layout(ptr, order), curve)]


def sort_along_curve(pos: Tensor, layout: Layout, order: str, exact: bool = True) -> Tensor:
    """`curve_order` for the `widest` coordinates. Unless it has to be `exact`, a kernel may use larger cells."""
    dims = pos.shape[1]
    if dims > _MAX_DIMS:
        raise ValueError(f"curves run through at most {_MAX_DIMS} dimensions, but `pos` has {dims} columns")
    if not len(pos):
        return torch.empty(0, dtype=torch.long, device=pos.device)
    curve = _curve(dims, order, pos.device)
    if kernel := kernels.find(kernels.curves, pos):
        try:
            return kernel.sort(pos, layout, curve, exact)
        except KernelError as error:
            error.warn()
    clouds = Clouds.from_layout(layout, len(pos))
    low = cloud_extremes(pos, clouds, "amin")
    side = (cloud_extremes(pos, clouds, "amax") - low).amax(-1, keepdim=True)
    last_cell = 2 ** (curve.steps * curve.levels) - 1
    cells = ((pos - low) / side.masked_fill(side == 0, 1) * last_cell + _WALL_OFFSET).long().clamp_(0, last_cell)
    return _walk(cells, clouds, curve)


def sort_cells(cells: Tensor, highest: Tensor, layout: Layout, order: str) -> Tensor:
    """Sort `(N, 3)` int64 cells by cloud, then along one of Point Transformer V3's curves.

    The curve fills the least cube that starts at 0, has a power of two as its side, and holds the cell `highest`.
    That is one number for each row, the same throughout a cloud, or one for all, and at most `MAX_CELL + 1`.
    """
    if not len(cells):
        return torch.empty(0, dtype=torch.long, device=cells.device)
    # Coarse levels decide the order, so cubes of all sizes can be stretched to the one that the tables walk.
    depths = (highest[:, None] >> torch.arange(_CELL_BITS, device=cells.device)).count_nonzero(1)
    cells = cells << (_CELL_BITS - depths)[:, None]
    cells = cells[:, [1, 0, 2]] if order.endswith("-trans") else cells
    curve = _curve(3, "z", cells.device)
    if order.startswith("hilbert"):  # No turn or mirror image of Hamilton's curve gives Skilling's.
        curve = curve._replace(table=_skilling_table(curve.levels, cells.device))
    else:
        cells = cells.flip(1)  # Here x is the highest bit of each digit.
    if kernel := kernels.find(kernels.curves, cells):
        try:
            return kernel.sort_cells(cells, layout, curve)
        except KernelError as error:
            error.warn()
    return _walk(cells, Clouds.from_layout(layout, len(cells)), curve)


def _walk(cells: Tensor, clouds: Clouds, curve: Curve) -> Tensor:
    """The rows by cloud, and then by the codes that the curve's table gives their cells."""
    table, levels, steps = curve.table, curve.levels, curve.steps
    axes = list(cells.t().contiguous())
    if curve.swaps_axes:
        axes[:2] = axes[1::-1]

    width = levels * len(axes)
    code, state = torch.zeros_like(axes[0]), torch.zeros_like(axes[0])
    for step in reversed(range(steps)):
        for axis, cell in enumerate(axes):
            state.add_((cell >> step * levels).bitwise_and_(2**levels - 1), alpha=2 ** (axis * levels))
        state = table.index_select(0, state)
        digits = state & (2**width - 1)
        code, state = digits.add(code, alpha=2**width) if step < steps - 1 else digits, state - digits
    rows = code.argsort(stable=True)
    return rows if clouds.count == 1 else rows[clouds.batch[rows].argsort(stable=True)]


@cache
def _curve(dims: int, order: str, device: torch.device) -> Curve:
    levels = max(9 // dims, 1)  # Bits of each axis that one table lookup consumes.
    table = torch.as_tensor(_transitions(dims, levels, order.startswith("hilbert")), device=device)
    return Curve(table, levels, min(63 // dims, 48) // levels, order.endswith("-trans"), _WALL_OFFSET)


def _transitions(dims: int, levels: int, hilbert: bool) -> np.ndarray:
    """Maps (orientation, `levels` bits of each axis) to (next orientation, those levels' digits along the curve).

    A Hilbert orientation is the corner where the curve enters a cube and how far its axes are rotated, as in
    Hamilton's "Compact Hilbert Indices". A Z curve has one orientation.
    """
    width, mask = levels * dims, 2**dims - 1
    entries = np.arange((dims << dims if hilbert else 1) << width)
    rotation, corner = entries >> width >> dims, entries >> width & mask
    gray = np.array([rank ^ rank >> 1 for rank in range(mask + 1)])
    entry = np.array([gray[max(rank - 1, 0) & ~1] for rank in range(mask + 1)])
    # The axis along which the curve leaves each sub-cube: the trailing ones of the nearest odd rank.
    turn = np.array([((((rank - 1) | 1) + 1) & -(((rank - 1) | 1) + 1)).bit_length() - 1 for rank in range(mask + 1)])
    turn[0] = 0
    code = np.zeros_like(entries)
    for level in reversed(range(levels)):
        digit = sum((entries >> (axis * levels + level) & 1) << axis for axis in range(dims))
        if hilbert:
            shift = (rotation + 1) % dims
            local = digit ^ corner
            digit = np.argsort(gray)[(local >> shift | local << dims - shift) & mask]
            corner = corner ^ (entry[digit] << shift | entry[digit] >> dims - shift) & mask
            rotation = (rotation + turn[digit] + 1) % dims
        code = code << dims | digit
    return (rotation << dims | corner) << width | code


class _Orientation(NamedTuple):
    """What the higher bits have done to the lower ones, in Skilling's "Programming the Hilbert curve"."""

    axes: tuple[int, ...] = (0, 1, 2)
    flips: tuple[int, ...] = (0, 0, 0)
    parity: int = 0

    def descend(self, bits: list[int]) -> tuple["_Orientation", int]:
        """The orientation within the sub-cube that has these `bits`, and that cube's place along the curve."""
        axes, flips, parity, digit = [*self.axes], [*self.flips], self.parity, 0
        for place, (axis, flip) in enumerate(zip(self.axes, self.flips, strict=True)):
            if bit := bits[axis] ^ flip:
                flips[0] ^= 1
            else:
                axes[0], axes[place] = axes[place], axes[0]
                flips[0], flips[place] = flips[place], flips[0]
            parity ^= bit
            digit = digit << 1 | parity
        return _Orientation(tuple(axes), tuple(flips), parity), digit


@cache
def _skilling_table(levels: int, device: torch.device) -> Tensor:
    """As `_transitions`, for Skilling's curve in 3D."""
    orientations, moves = [_Orientation()], []
    for orientation in orientations:  # The list grows as new ones are reached.
        for corner in range(8):
            inner, place = orientation.descend([corner >> axis & 1 for axis in range(3)])
            if inner not in orientations:
                orientations.append(inner)
            moves.append((orientations.index(inner), place))
    width = 3 * levels
    entries = np.arange(len(orientations) << width)
    state, code = entries >> width, np.zeros_like(entries)
    for level in reversed(range(levels)):
        corners = sum((entries >> (axis * levels + level) & 1) << axis for axis in range(3))
        state, digit = np.array(moves)[8 * state + corners].T
        code = code << 3 | digit
    return torch.as_tensor(state << width | code, device=device)
