"""Grouping points by voxel."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor

from pointgraph.geometry.points import as_points, check_and_measure, lowest_corners, read_points, widest
from pointgraph.geometry.segments import reduce_segments, sorted_layout, unpool
from pointgraph.inputs.clouds import Clouds, Layout
from pointgraph.runtime.checks import check_length
from pointgraph.runtime.operators import index_operator, unknown_size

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
    ptr: Tensor
    order: Tensor
    """With `ptr`, the `Layout` of the points by voxel."""

    def reduce(self, values: Tensor, reduce: str) -> Tensor:
        """`(V, C)` from the points' `(N, C)` values."""
        return reduce_segments(values, self.index, self.first.shape[0], reduce, Layout(self.ptr, self.order))

    def unpool(self, values: Tensor) -> Tensor:
        """`(N, C)`: each point's row of the voxels' `(V, C)` values."""
        return unpool(values, self.index, Layout(self.ptr, self.order))

    def centroids(self, pos: Tensor) -> Tensor:
        """`(V, D)` the mean of each voxel's points, differentiable in `pos`."""
        pos = as_points("pos", pos)
        anchors = pos.detach().index_select(0, self.first)  # Small offsets sum without losing digits.
        return anchors + self.reduce(pos - anchors.index_select(0, self.index), "mean")


def voxelize(pos: Tensor, size: float, batch: Tensor | None = None, origin: Origin = None) -> Voxels:
    """Group points by cubes of side `size`, on a grid that has a corner at `origin`, or at each cloud's lowest."""
    points, corner = read_points(pos, batch)[0], check_origin(origin)
    if corner is not None and len(corner) not in (1, points.shape[1]):
        raise ValueError(
            f"`origin` must be one number or {points.shape[1]}, one for each column of `pos`, got {corner}"
        )
    return Voxels(*group_voxels(points, check_length("voxel_size", size), batch, None if corner is None else [*corner]))


def find_cells(pos: Tensor, size: float, clouds: Clouds, origin: Sequence[float] | None) -> Tensor:
    """The cell of each of the `widest` points, in their type, counted from the lowest of its cloud."""
    corner = lowest_corners(pos, clouds) if origin is None else torch.tensor(origin, dtype=pos.dtype, device="cpu")
    cells = (pos - corner.to(pos.device, non_blocking=True)).div_(size).add_(_WALL_TOLERANCE).floor_()
    return cells if origin is None else cells - lowest_corners(cells, clouds)


def check_resolution(pos: Tensor, largest: float, size: float, clouds: Clouds) -> None:
    """Refuse a cloud that lies where its dtype has steps larger than a voxel. A few far outliers may lie there."""
    limit = 2.0 ** (math.floor(math.log2(size)) + 1) / torch.finfo(pos.dtype).eps
    if largest < limit:
        return
    coarse = clouds.batch[(pos.abs() >= limit).any(1)].bincount(minlength=clouds.count)
    if (2 * coarse > clouds.sizes).any():
        raise ValueError(
            f"`pos` is {pos.dtype} and reaches {largest:g}, where that type has steps larger than the voxels of "
            f"{size:g}; keep coordinates in float64 from the file on, or subtract an offset before narrowing them"
        )


def _fake_voxels(pos: Tensor, *_: object) -> list[Tensor]:
    rows, voxels = pos.shape[0], unknown_size()
    return [pos.new_empty(count, dtype=torch.long) for count in (rows, voxels, voxels, voxels + 1, rows)]


@index_operator(_fake_voxels)
def group_voxels(pos: Tensor, size: float, batch: Tensor | None, origin: Sequence[float] | None) -> list[Tensor]:
    """The fields of `Voxels`."""
    clouds = Clouds(batch, len(pos), pos.device)
    if not len(pos):
        return [pos.new_zeros(count, dtype=torch.long) for count in (0, 0, 0, 1, 0)]
    cells = find_cells(wide := widest(pos), size, clouds, origin).t().contiguous()
    extents, keys = cells.amax(1) + 1, clouds.batch
    for column, extent in zip(cells.long(), extents.long(), strict=True):
        keys = column.addcmul_(keys, extent)
    keys, order = keys.sort(stable=True)
    numbers = (keys.diff(prepend=keys[:1]) != 0).cumsum(0)
    largest, (grid_size, last) = check_and_measure({"pos": wide}, extents.prod(), numbers[-1])
    check_resolution(pos, largest, size, clouds)
    if not clouds.count * grid_size < 2**62:
        raise ValueError(
            f"`voxel_size` {size} cuts the clouds into over 2**62 voxels; use larger ones or drop outliers"
        )
    ptr = sorted_layout(numbers, int(last) + 1).ptr
    first = order[ptr[:-1]]
    return [torch.empty_like(order).scatter_(0, order, numbers), first, clouds.batch[first], ptr, order]
