"""A scan as the lowest point in each cell of a fixed grid."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy  # It loads `ndimage`, which takes a tenth of a second, on first use.
import torch
from torch import Tensor

from pointgraph.geometry.points import as_points, check_and_read, widest
from pointgraph.geometry.voxels import voxelize

_REACH = 2  # A window's centre stays this many cells from a point, so that none hangs over an edge or a void.


def scan_points(pos: Tensor) -> Tensor:
    """Checked `(N, 3)` coordinates, in float64 on the CPU."""
    points = as_points("pos", pos)
    if points.shape[1] != 3:
        raise ValueError(f"`pos` must have shape (N, 3), with the height last, got {tuple(pos.shape)}")
    points = widest(points.detach().cpu())
    check_and_read({"pos": points})
    return points


class Cells(NamedTuple):
    """The occupied cells."""

    of_point: Tensor
    """`(N,)` the cell of each point."""
    lowest: Tensor
    """`(V, 3)` the lowest point of each cell."""


def lowest_points(pos: Tensor, cell_size: float) -> Cells:
    """Group `scan_points` by squares seen from above."""
    of_point, first, *_ = voxelize((pos[:, :2] / cell_size).floor_(), 1.0)
    z = pos[:, 2]
    floor = z[first].scatter_reduce_(0, of_point, z, "amin")
    rows = (z == floor[of_point]).nonzero()[:, 0]
    return Cells(of_point, pos[first.scatter_reduce(0, of_point[rows], rows, "amin", include_self=False)])


def heights_above_openings(lowest: Tensor, cell_size: float, windows: Sequence[int]) -> Tensor:
    """`(V, len(windows))`. An opening removes what is narrower than its window of cells, but follows an even slope."""
    cells = (lowest[:, :2] / cell_size).floor().long()
    place = tuple((cells - cells.amin(0) + _REACH).numpy().T)
    z = (lowest[:, 2] - lowest[:, 2].min()).numpy()
    raster = np.full([axis.max() + 1 + _REACH for axis in place], np.inf)
    raster[place] = z
    is_void = scipy.ndimage.minimum_filter(raster, 2 * _REACH + 1, mode="nearest") == np.inf
    heights = []
    for window in windows:
        eroded = scipy.ndimage.minimum_filter(raster, window, mode="nearest")
        eroded[is_void] = -np.inf
        heights.append(z - scipy.ndimage.maximum_filter(eroded, window, mode="nearest")[place])
    return torch.from_numpy(np.stack(heights, axis=1))
