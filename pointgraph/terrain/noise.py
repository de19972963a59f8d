"""Finding stray points: under the ground, high in the air, or far from the scan."""

from itertools import product

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pointgraph.checks import check_length, check_probability
from pointgraph.geometry.voxels import voxelize
from pointgraph.terrain.cells import scan_points

_SCALES = 7
Counts = NDArray[np.int64]


def _surroundings(cells: Tensor, counts: Tensor) -> tuple[Counts, Counts, Counts]:
    """For sorted voxels: the points in the 3 x 3 x 3 around each, in the columns under those, and in whole columns."""
    x, y, z = (cells - cells.amin(0) + 1).long().numpy().T
    depth, height = int(y.max()) + 2, int(z.max()) + 2
    columns = (x * depth + y) * height
    keys, running = columns + z, np.concatenate([[0], counts.numpy().cumsum()])
    bottom, under, over, top = np.zeros((4, len(keys)), np.int64)
    for east, north in product((-1, 0, 1), repeat=2):
        shift = (east * depth + north) * height
        for total, bound in (bottom, columns), (under, keys - 1), (over, keys + 2), (top, columns + height):
            total += running[keys.searchsorted(bound + shift)]
    return over - under, under - bottom, top - bottom


def find_noise(pos: Tensor, gap: float = 1.0, max_share: float = 0.01) -> Tensor:
    """Mark points that lie apart from the scan, alone or in small groups, whatever its density.

    Voxels of side `gap`, then twice that and so on up to 64 times, are each compared with the column that they stand
    in. A voxel is noise if it and its neighbours hold at most `max_share` of the column's points, and either lie at
    its bottom or hold too few points to be a wire: under one in three `gap`s.

    Args:
        pos: `(N, 3)` coordinates.
        gap: The least distance that sets a point apart.
        max_share: Lower it where under this share of the points reach the ground through thick forest.

    Returns:
        `(N,)` true for noise.

    Example:
        >>> pos = torch.rand(5000, 3) * torch.tensor([20, 20, 0.1])
        >>> pos[7, 2] = -9
        >>> find_noise(pos).nonzero().tolist()
        [[7]]
    """
    points, gap, max_share = scan_points(pos), check_length("gap", gap), check_probability("max_share", max_share)
    if not len(points):
        return torch.zeros(0, dtype=torch.bool, device=pos.device)
    cells, counts = (points / gap).floor_(), torch.ones(len(points), dtype=torch.long, device="cpu")
    levels = []
    for scale in range(_SCALES):
        parent, first, *_ = voxelize(cells, 1.0)
        cells, counts = cells[first], torch.zeros_like(first).index_add_(0, parent, counts)
        near, below, column = _surroundings(cells, counts)
        is_low = near + below <= max_share * column
        if scale == _SCALES - 1:  # A point far from the scan has a column to itself, so it gets the usual one.
            column = np.maximum(column, np.average(column, weights=counts.numpy()))
        is_alone = (scale > 0) & (near <= 2**scale) & (near <= max_share * column)
        levels.append((parent, torch.from_numpy(is_low | is_alone)))
        cells = (cells / 2).floor_()
    is_noise = torch.zeros_like(levels[-1][1])
    for parent, found in reversed(levels):
        is_noise = (is_noise | found)[parent]
    return is_noise.to(pos.device)
