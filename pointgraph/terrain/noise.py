"""Finding stray points: under the ground, high in the air, or far from the scan."""

from itertools import product

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.spatial import KDTree
from torch import Tensor

from pointgraph.geometry.voxels import voxelize
from pointgraph.runtime.checks import check_length, check_probability
from pointgraph.terrain.cells import fits_in_keys, scan_points, without_voids
from pointgraph.terrain.surfaces import components

_SCALES = 7
Counts = NDArray[np.int64]


class _Columns:
    """Counts of the points in the 3 x 3 columns around each of some sorted voxels."""

    def __init__(self, cells: Tensor, counts: Tensor) -> None:
        x, y, z = cells.long().numpy().T
        x, y, z = x - x.min() + 1, y - y.min() + 1, z - z.min() + 1
        self.depth, self.height = int(y.max()) + 2, int(z.max()) + 2
        self.feet = (x * self.depth + y) * self.height
        self.keys, self.running = self.feet + z, np.concatenate([[0], counts.numpy().cumsum()])

    def _before(self, keys: Counts, norths: tuple[int, ...] = (-1, 0, 1)) -> Counts:
        """The points that come before `keys`, summed over their shifts to the columns around."""
        shifts = [(east * self.depth + north) * self.height for east, north in product((-1, 0, 1), norths)]
        return np.sum([self.running[self.keys.searchsorted(keys + shift)] for shift in shifts], axis=0)

    def whole(self) -> Counts:
        """Three columns in a row are one run of keys."""
        return self._before(self.feet, (2,)) - self._before(self.feet, (-1,))

    def near_and_below(self, voxels: Counts) -> tuple[Counts, Counts]:
        """The points in the 3 x 3 x 3 around each of `voxels`, and under those."""
        under = self._before(self.keys[voxels] - 1)
        return self._before(self.keys[voxels] + 2) - under, under - self._before(self.feet[voxels])


def _points_in_group(cells: Tensor, counts: Tensor) -> Counts:
    """For each voxel, the points in all that it is joined to by voxels that touch."""
    pairs = torch.from_numpy(KDTree(cells.numpy()).query_pairs(1, p=np.inf, output_type="ndarray"))
    group = components(pairs[:, 0], pairs[:, 1], len(cells))
    return torch.zeros_like(counts).index_add_(0, group, counts)[group].numpy()


def _stray_voxels(cells: Tensor, counts: Tensor, scale: int, max_share: float) -> Tensor:
    columns = _Columns(cells, counts)
    whole = usual = columns.whole()
    if scale == _SCALES - 1:  # A point far from the scan has a column to itself, so it gets the usual one.
        is_apart = _points_in_group(cells, counts) <= 2**scale  # More are a sparser part of the scan.
        usual = np.where(is_apart, np.maximum(whole, np.average(whole, weights=counts.numpy())), whole)
    suspects = np.flatnonzero(counts.numpy() <= max_share * usual)
    near, below = columns.near_and_below(suspects)
    is_low = near + below <= max_share * whole[suspects]
    is_alone = (scale > 0) & (near <= 2**scale) & (near <= max_share * usual[suspects])
    is_stray = np.zeros(len(cells), bool)
    is_stray[suspects] = is_low | is_alone
    return torch.from_numpy(is_stray)


def find_noise(pos: Tensor, gap: float = 1.0, max_share: float = 0.01) -> Tensor:
    """Mark points that lie apart from the scan, alone or in small groups, whatever its density.

    Voxels of side `gap`, then twice that and so on up to 64 times, are each compared with the column that they stand
    in. A voxel is noise if it and its neighbours hold at most `max_share` of the column's points, and either lie at
    its bottom or hold too few points to be a wire: under one in three `gap`s. A group of up to 64 points that
    touches no other of the largest voxels is compared with the scan's usual column instead.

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
    least, most = (cells - cells[0]).aminmax()
    is_compact, levels = fits_in_keys((most - least).expand(3)), []
    for scale in range(_SCALES):
        places = cells if is_compact else without_voids(cells)
        parent, first, *_ = voxelize(places, 1.0)
        cells, counts = cells[first], torch.zeros_like(first).index_add_(0, parent, counts)
        levels.append((parent, _stray_voxels(cells if is_compact else places[first], counts, scale, max_share)))
        cells = (cells / 2).floor_()
    is_noise = torch.zeros_like(levels[-1][1])
    for parent, found in reversed(levels):
        is_noise = (is_noise | found)[parent]
    return is_noise.to(pos.device)
