"""Grouping points by voxel."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor

from pointgraph.checks import check_length
from pointgraph.clouds import Clouds
from pointgraph.geometry.points import as_points, cloud_extremes, exact_points, read_points
from pointgraph.ops.define import index_operator, unknown_size
from pointgraph.ops.segments import reduce_segments

# A point on a voxel's wall belongs to the upper voxel even if rounding left it this far (in voxels) below.
_WALL_TOLERANCE = 2.0**-20
Origin = float | Sequence[float] | Tensor | None


def check_origin(origin: Origin) -> tuple[float, ...] | None:
    """A corner of a voxel grid, as finite numbers: one for all axes, or one for each."""
    if origin is None:
        return None
    given = origin.tolist() if hasattr(origin, "tolist") else origin
    corner = tuple(given) if isinstance(given, Sequence) else (given,)
    if not corner or not all(isinstance(each, (int, float, Real)) and math.isfinite(each) for each in corner):
        raise ValueError(f"`origin` must be a finite number, one for each axis, or None, got {origin}")
    return tuple(map(float, corner))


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
        pos = as_points("pos", pos)
        anchors = pos.detach().index_select(0, self.first)  # Small offsets sum without losing digits.
        return anchors + reduce_segments(
            pos - anchors.index_select(0, self.index), self.index, anchors.shape[0], "mean"
        )


def voxelize(pos: Tensor, size: float, batch: Tensor | None = None, origin: Origin = None) -> Voxels:
    """Group points by cubes of side `size`, on a grid that has a corner at `origin`, or at each cloud's lowest."""
    points, corner = read_points(pos, batch)[0], check_origin(origin)
    if corner is not None and len(corner) not in (1, points.shape[1]):
        raise ValueError(
            f"`origin` must be one number or {points.shape[1]}, one for each column of `pos`, got {corner}"
        )
    return Voxels(*group_voxels(points, check_length("voxel_size", size), batch, None if corner is None else [*corner]))


def _fake_voxels(pos: Tensor, *_: object) -> list[Tensor]:
    return [pos.new_empty(count, dtype=torch.long) for count in (pos.shape[0], *[unknown_size()] * 2)]


@index_operator(_fake_voxels)
def group_voxels(pos: Tensor, size: float, batch: Tensor | None, origin: Sequence[float] | None) -> list[Tensor]:
    """The fields of `Voxels`."""
    pos, clouds = exact_points("pos", pos), Clouds(batch, len(pos), pos.device)
    rows = torch.arange(len(pos), device=pos.device)
    if not len(pos):
        return [rows, rows, rows]
    corner = cloud_extremes(pos, clouds, "amin") if origin is None else pos.new_tensor(origin)
    grid = ((pos - corner) / size + _WALL_TOLERANCE).floor_()
    cells = (grid if origin is None else grid - cloud_extremes(grid, clouds, "amin")).unbind(1)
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
    return [rows.scatter_(0, order, opens.cumsum(0) - 1), first, clouds.batch[first]]
