"""A scan as the lowest point in each cell of a fixed grid."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pointgraph.geometry.points import as_points, check_and_read, widest
from pointgraph.geometry.voxels import voxelize

_REACH = 2  # A window's centre stays this many cells from a point, so that none hangs over an edge or a void.
_CELLS_PER_POINT = 8  # Up to here, a raster groups points faster than a sort does.


def scan_points(pos: Tensor) -> Tensor:
    """Checked `(N, 3)` coordinates, in float64 on the CPU."""
    points = as_points("pos", pos)
    if points.shape[1] != 3:
        raise ValueError(f"`pos` must have shape (N, 3), with the height last, got {tuple(pos.shape)}")
    points = widest(points.detach().cpu())
    check_and_read({"pos": points})
    return points


def without_voids(cells: Tensor) -> Tensor:
    """Integer coordinates whose empty stretches are shortened, so that no far point makes a key overflow.

    Cells keep their order along each axis, and touch the same others.
    """
    columns = []
    for column in cells.T:
        values, of_cell = column.unique(return_inverse=True)
        columns.append(values.diff(prepend=values[:1]).clamp_(max=2).cumsum(0)[of_cell])
    return torch.stack(columns, dim=1)


def fits_in_keys(extents: Tensor) -> bool:
    """Whether the cells of a grid of these extents, with a margin, can be numbered in 64 bits."""
    return math.prod(extent + 3 for extent in extents.tolist()) < 2**61


def group_cells(pos: Tensor) -> tuple[Tensor, Tensor]:
    """The unit square of each of `(N, 2)` points, and each square's first point. They are sorted by x, then by y."""
    cells = pos.T.contiguous().floor()
    cells -= cells.amin(1, keepdim=True)
    extents = cells.amax(1) + 1
    if extents.prod() > _CELLS_PER_POINT * len(pos):
        return voxelize(cells.T if fits_in_keys(extents) else without_voids(cells.T), 1.0)[:2]
    keys = (cells[0] * extents[1] + cells[1]).long()
    first = keys.new_full((int(extents.prod()),), len(pos))
    first.scatter_reduce_(0, keys, torch.arange(len(pos), device=keys.device), "amin")
    is_occupied = first < len(pos)
    return (is_occupied.cumsum(0) - 1).take(keys), first[is_occupied]


class Cells(NamedTuple):
    """The occupied cells."""

    of_point: Tensor
    """`(N,)` the cell of each point."""
    lowest: Tensor
    """`(V, 3)` the lowest point of each cell."""


def lowest_points(pos: Tensor, cell_size: float) -> Cells:
    """Group `scan_points` by squares seen from above."""
    of_point, first = group_cells(pos[:, :2] / cell_size)
    z = pos[:, 2]
    floor = z[first].scatter_reduce_(0, of_point, z, "amin")
    rows = (z == floor.take(of_point)).nonzero()[:, 0]
    return Cells(of_point, pos[first.scatter_reduce(0, of_point[rows], rows, "amin", include_self=False)])


def heights_above_openings(
    lowest: Tensor, cell_size: float, windows: Sequence[int], dtype: torch.dtype = torch.float32
) -> Tensor:
    """`(V, len(windows))` for odd, growing windows. An opening removes what is narrower, but follows an even slope."""
    cells = (lowest[:, :2] / cell_size).floor().long()
    place = tuple((cells - cells.amin(0) + _REACH).numpy().T)
    z = (lowest[:, 2] - lowest[:, 2].median()).to(dtype).numpy()
    raster = np.full([axis.max() + 1 + _REACH for axis in place], np.inf, z.dtype)
    raster[place] = z
    is_void = _widen(raster, np.minimum, 0, _REACH) == np.inf
    heights, eroded, reach = [], raster, 0
    for window in windows:
        eroded, reach = _widen(eroded, np.minimum, reach, window // 2), window // 2
        opened = _widen(np.where(is_void, -np.inf, eroded), np.maximum, 0, reach)
        heights.append(z - opened[place])
    return torch.from_numpy(np.stack(heights, axis=1))


def _widen(raster: NDArray[np.floating], extreme: np.ufunc, reach: int, wanted: int) -> NDArray[np.floating]:
    """From the extremes within `reach` cells of each cell, those within `wanted`.

    Each pass over whole rows triples the window, which is several times faster than `scipy.ndimage`'s filters.
    """
    while reach < wanted:
        step = min(2 * reach + 1, wanted - reach)
        for _ in range(2):  # Once along each axis.
            wider = np.empty_like(raster)
            extreme(raster[step:], raster[:-step], out=wider[step:])
            extreme(raster[:step], raster[:1], out=wider[:step])
            extreme(wider[:-step], raster[step:], out=wider[:-step])
            extreme(wider[-step:], raster[-1:], out=wider[-step:])
            raster = wider.T
        reach += step
    return raster
