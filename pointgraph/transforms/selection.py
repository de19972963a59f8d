"""Transforms that drop or reorder points."""

import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.transforms import BaseTransform

from pointgraph.geometry import curve_order
from pointgraph.geometry.curves import check_order
from pointgraph.geometry.points import check_points
from pointgraph.geometry.voxels import Origin, check_origin, voxelize
from pointgraph.runtime.checks import check_count, check_length, check_probability
from pointgraph.terrain import find_noise
from pointgraph.transforms.attributes import for_each_cloud, positions, refuse_batch, select_points


class VoxelSubsample(BaseTransform):
    """Keep one point of each voxel, with its attributes and the edges among the points kept.

    Args:
        voxel_size: A voxel's side.
        origin: As in `VoxelPool`.
        random: Keep a random point, drawn from torch's generator, instead of the first.
    """

    def __init__(self, voxel_size: float, *, origin: Origin = None, random: bool = False) -> None:
        self.voxel_size, self.origin = check_length("voxel_size", voxel_size), check_origin(origin)
        self.random = random

    def forward(self, data: Data) -> Data:
        refuse_batch(data)
        voxels = voxelize(positions(data), self.voxel_size, data.batch, self.origin)
        rows = voxels.first
        if self.random:
            rows = voxels.order[voxels.ptr[:-1] + torch.randint_like(rows, 2**62) % voxels.ptr.diff()]
        return select_points(data, rows.sort().values)

    def __repr__(self) -> str:
        return f"VoxelSubsample({self.voxel_size}{', random=True' if self.random else ''})"


class SpatialSort(BaseTransform):
    """Reorder the points along a curve, so that neighbours lie close in memory. Attributes and edges follow.

    Args:
        order: As in `curve_order`.
    """

    def __init__(self, order: str = "hilbert") -> None:
        self.order = check_order(order)

    def forward(self, data: Data) -> Data:
        refuse_batch(data)
        return select_points(data, curve_order(positions(data), data.batch, self.order))

    def __repr__(self) -> str:
        return f"SpatialSort({self.order!r})"


class RandomCrop(BaseTransform):
    """Keep the points nearest to a random one, in their order. Attributes and edges follow.

    Args:
        num_points: Points to keep of each cloud. A smaller cloud is kept whole.
        dims: The crop is a square or cube in this many leading coordinates: 2 for terrain, 3 for rooms and objects.

    Example:
        >>> RandomCrop(100)(Data(pos=torch.rand(1000, 3)))
        Data(pos=[100, 3])
    """

    def __init__(self, num_points: int, dims: int = 2) -> None:
        self.num_points, self.dims = check_count("num_points", num_points), check_count("dims", dims)

    def forward(self, data: Data) -> Data:
        refuse_batch(data)
        is_inside = for_each_cloud(self._crop, data)
        return data if is_inside.all() else select_points(data, is_inside.nonzero()[:, 0])

    def _crop(self, pos: Tensor) -> Tensor:
        pos = check_points("pos", pos).detach()[:, : self.dims]
        if len(pos) <= self.num_points:
            return pos.new_ones(len(pos), dtype=torch.bool)
        reach = (pos - pos[torch.randint(len(pos), ())]).abs_().amax(1)
        rows = reach.topk(self.num_points, largest=False, sorted=False).indices
        return pos.new_zeros(len(pos), dtype=torch.bool).index_fill_(0, rows, True)

    def __repr__(self) -> str:
        return f"RandomCrop({self.num_points})"


class RemoveNoise(BaseTransform):
    """Drop the points that `terrain.find_noise` marks, with its arguments. Attributes and edges follow."""

    def __init__(self, gap: float = 1.0, max_share: float = 0.01) -> None:
        self.gap, self.max_share = check_length("gap", gap), check_probability("max_share", max_share)

    def forward(self, data: Data) -> Data:
        refuse_batch(data)
        is_noise = for_each_cloud(lambda pos: find_noise(pos, self.gap, self.max_share), data)
        return select_points(data, (~is_noise).nonzero()[:, 0])

    def __repr__(self) -> str:
        return f"RemoveNoise(gap={self.gap})"
