"""Grouping points by voxel."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pointgraph.checks import check_length
from pointgraph.geometry.points import check_points, cloud_extremes, read_points
from pointgraph.ops.segments import reduce_segments

# A point on a voxel's wall belongs to the upper voxel even if rounding left it this far (in voxels) below.
_WALL_TOLERANCE = 2.0**-20


class Voxels(NamedTuple):
    """The occupied voxels, ordered by cloud and then by cell."""

    index: Tensor  # type: ignore[assignment]
    """`(N,)` the voxel of each point."""
    first: Tensor
    """`(V,)` the lowest row in each voxel."""
    batch: Tensor
    """`(V,)` the cloud of each voxel."""

    def centroids(self, pos: Tensor) -> Tensor:
        """`(V, D)` the mean of each voxel's points, differentiable in `pos`."""
        pos = check_points("pos", pos)
        pos = pos if pos.is_floating_point() else pos.float()
        anchors = pos.detach().index_select(0, self.first)  # Small offsets sum without losing digits.
        return anchors + reduce_segments(pos - anchors.index_select(0, self.index), self.index, len(anchors), "mean")


@torch.compiler.disable
def voxelize(pos: Tensor, size: float, batch: Tensor | None = None) -> Voxels:
    """Group points by cubes of side `size`, on a grid that starts at each cloud's own lowest corner."""
    size = check_length("voxel_size", size)
    pos, clouds = read_points(pos, batch)
    rows = torch.arange(len(pos), device=pos.device)
    if not len(pos):
        return Voxels(rows, rows, rows)
    cells = ((pos - cloud_extremes(pos, clouds, "amin")) / size + _WALL_TOLERANCE).floor_().unbind(1)
    extents = (torch.stack([column.max() for column in cells]) + 1).tolist()
    if clouds.count * math.prod(extents) >= 2**62:
        raise ValueError(
            f"`voxel_size` {size} cuts the clouds into over 2**62 voxels; use larger ones or drop outliers"
        )
    keys = clouds.batch
    for column, extent in zip(cells, extents, strict=True):
        keys = column.long().add_(keys, alpha=int(extent))
    keys, order = keys.sort(stable=True)
    opens = torch.ones_like(keys, dtype=torch.bool)
    opens[1:] = keys[1:] != keys[:-1]
    first = order[opens]
    return Voxels(rows.scatter_(0, order, opens.cumsum(0) - 1), first, clouds.batch[first])
