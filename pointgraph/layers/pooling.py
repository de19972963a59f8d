"""Pooling points into voxels, and back."""

from typing import NamedTuple

from torch import Tensor, nn

from pointgraph.geometry.segments import check_reduction
from pointgraph.geometry.voxels import Origin, check_origin, voxelize
from pointgraph.inputs.tokens import KnowsCloudCount, Points
from pointgraph.layers.point_input import read_point_input
from pointgraph.runtime.checks import check_length


class _Pooled(NamedTuple):
    x: Tensor
    """`(V, C)` features."""
    pos: Tensor
    """`(V, D)` the mean of each voxel's points; from a `StridedVoxelConv`, its cell."""
    batch: Tensor
    """`(V,)` cloud ids."""
    inverse: Tensor
    """`(N,)` the voxel of each input point."""


class Pooled(KnowsCloudCount, _Pooled):
    """One point for each occupied voxel, ordered by cloud. Layers take it as input, like a `Data` object.

    It is the named tuple `(x, pos, batch, inverse)`, where `inverse` holds the voxel of each input point.

    Example:
        >>> pooled = VoxelPool(1.0)(torch.ones(3, 1), torch.tensor([[0.0], [0.5], [2.0]]))
        >>> isinstance(pooled, Pooled), pooled.inverse.tolist()
        (True, [0, 0, 1])
    """

    def unpool(self, x: Tensor) -> Tensor:
        """The inverse of pooling: give each input point its voxel's row of `(V, C)` `x`."""
        if x.shape[0] != self.pos.shape[0]:
            raise ValueError(f"`x` must have a row for each of {self.pos.shape[0]} voxels, got {tuple(x.shape)}")
        return x.index_select(0, self.inverse)


class VoxelPool(nn.Module):
    """Merge the points of each voxel.

    Args:
        voxel_size: A voxel's side, in the units of `pos`.
        reduce: `"max"`, `"mean"` or `"sum"`, for the features.
        origin: A corner of the grid: one number, or one for each axis. By default the grid starts at each cloud's own
            lowest corner, so that tiles, crops and stray points move it.

    Example:
        >>> pooled = VoxelPool(1.0)(torch.tensor([[1.0], [3.0], [5.0]]), torch.tensor([[0.0], [0.5], [2.0]]))
        >>> pooled.x.tolist(), pooled.unpool(pooled.x).tolist()
        ([[3.0], [5.0]], [[3.0], [3.0], [5.0]])
    """

    def __init__(self, voxel_size: float, reduce: str = "max", *, origin: Origin = None) -> None:
        super().__init__()
        self.voxel_size, self.reduce = check_length("voxel_size", voxel_size), check_reduction(reduce)
        self.origin = check_origin(origin)

    def reset_parameters(self) -> None:
        """There are none."""

    def forward(self, x: Points, pos: Tensor | None = None, batch: Tensor | None = None) -> Pooled:
        """Pool a `Data` object, or `(N, C)` features with their coordinates and cloud ids."""
        x, pos, clouds = read_point_input(x, pos, batch)
        voxels = voxelize(pos, self.voxel_size, None if clouds.is_single else clouds.batch, self.origin)
        features = voxels.reduce(x, self.reduce)
        return Pooled(features, voxels.centroids(pos), voxels.batch, voxels.index).with_count(clouds.stated_count)

    def extra_repr(self) -> str:
        return f"{self.voxel_size}, reduce={self.reduce!r}" + ("" if self.origin is None else f", origin={self.origin}")
