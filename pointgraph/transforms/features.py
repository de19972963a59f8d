"""Transforms that give each point a new attribute."""

import torch
from torch_geometric.data import Data
from torch_geometric.transforms import BaseTransform

from pointgraph.geometry.normals import Viewpoint, estimate_normals
from pointgraph.runtime.checks import check_count, check_length
from pointgraph.terrain import height_above_ground
from pointgraph.transforms.attributes import for_each_cloud, positions, refuse_batch


class HeightAboveGround(BaseTransform):
    """Add `terrain.height_above_ground`, with its arguments, as the last column of `x`.

    Args:
        attr_name: Store the `(N,)` heights under this name instead.
    """

    def __init__(self, cell_size: float = 1.0, max_object_size: float = 40.0, attr_name: str | None = None) -> None:
        self.cell_size, self.attr_name = check_length("cell_size", cell_size), attr_name
        self.max_object_size = check_length("max_object_size", max_object_size)

    def forward(self, data: Data) -> Data:
        refuse_batch(data)
        height = for_each_cloud(lambda pos: height_above_ground(pos, self.cell_size, self.max_object_size), data)
        if self.attr_name is not None:
            data[self.attr_name] = height
        elif data.x is None:
            data.x = height[:, None]
        else:
            data.x = torch.column_stack([data.x, height.to(data.x.dtype) if data.x.is_floating_point() else height])
        return data

    def __repr__(self) -> str:
        return f"HeightAboveGround(cell_size={self.cell_size})"


class EstimateNormals(BaseTransform):
    """Set `data.normal` to `estimate_normals(data.pos, k, data.batch, towards)`.

    Example:
        >>> EstimateNormals()(Data(pos=torch.rand(100, 3)))
        Data(pos=[100, 3], normal=[100, 3])
    """

    def __init__(self, k: int = 16, towards: Viewpoint = None) -> None:
        self.k, self.towards = check_count("k", k, 3), towards

    def forward(self, data: Data) -> Data:
        data.normal = estimate_normals(positions(data), self.k, data.batch, self.towards)
        return data

    def __repr__(self) -> str:
        return f"EstimateNormals(k={self.k})"
