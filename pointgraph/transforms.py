"""PyG transforms on our geometry. They need no compiled extension, and work in `DataLoader` workers."""

import torch
from torch import Tensor
from torch_geometric.data import Batch, Data
from torch_geometric.transforms import BaseTransform
from torch_geometric.utils import to_undirected

from pointgraph.geometry import curve_order, knn_graph, radius_graph
from pointgraph.geometry.curves import check_order
from pointgraph.geometry.neighbors import check_radius
from pointgraph.geometry.points import check_points
from pointgraph.geometry.voxels import Origin, check_origin, voxelize
from pointgraph.runtime.checks import check_count, check_length, check_probability
from pointgraph.terrain import find_noise, height_above_ground

__all__ = ["HeightAboveGround", "KNNGraph", "RadiusGraph", "RandomCrop", "RemoveNoise", "SpatialSort", "VoxelSubsample"]


def _positions(data: Data) -> Tensor:
    if getattr(data, "pos", None) is None:
        raise ValueError("this transform needs coordinates in `data.pos`")
    return data.pos


def _refuse_batch(data: Data) -> None:
    if isinstance(data, Batch):  # Its record of where each cloud's rows and edges lie would go stale.
        raise TypeError("apply this transform to each Data object before batching, for example in the dataset")


def _with_graph(data: Data, edge_index: Tensor) -> Data:
    """Replace the graph. Attributes of the old edges go with them, as `edge_attr` does in PyG's transforms."""
    for key in [key for key in data.keys() if key != "edge_index" and _is_per_edge(data, key)]:  # noqa: SIM118
        del data[key]
    data.edge_index = edge_index
    return data


def _is_per_edge(data: Data, key: str) -> bool:
    """A length can equal the number of edges by chance, so the name has to say so too."""
    return key == "edge_attr" or (data.edge_index is not None and "edge" in key and data.is_edge_attr(key))


def _renumbered(data: Data, rows: Tensor) -> Data:
    """Only the points `rows`, in that order, with the edges and faces among them."""
    new_rows = rows.new_full((len(data.pos),), -1).scatter_(0, rows, torch.arange(len(rows), device=rows.device))
    out = data.subgraph(rows)
    if data.edge_index is not None and "y" in data and data.is_edge_attr("y") and not data.is_node_attr("y"):
        out.y = data.y  # A cloud's labels, as many as its edges by chance.
    if data.face is not None:
        face = new_rows[data.face]
        out.face = face[:, (face >= 0).all(0)]
    return out


class KNNGraph(BaseTransform):
    """Set `edge_index` to `knn_graph(data.pos, ...)`, with the arguments of PyG's transform.

    Example:
        >>> KNNGraph(4, loop=True)(Data(pos=torch.rand(10, 3)))
        Data(pos=[10, 3], edge_index=[2, 40])
    """

    def __init__(
        self,
        k: int = 6,
        loop: bool = False,
        force_undirected: bool = False,
        flow: str = "source_to_target",
        cosine: bool = False,
        num_workers: int = 1,
    ) -> None:
        self.k, self.force_undirected = check_count("k", k), force_undirected
        self.loop, self.flow, self.cosine, self.num_workers = loop, flow, cosine, num_workers

    def forward(self, data: Data) -> Data:
        edge_index = knn_graph(
            _positions(data), self.k, data.batch, self.loop, self.flow, self.cosine, self.num_workers
        )
        return _with_graph(
            data, to_undirected(edge_index, num_nodes=len(data.pos)) if self.force_undirected else edge_index
        )

    def __repr__(self) -> str:
        return f"KNNGraph(k={self.k})"


class RadiusGraph(BaseTransform):
    """Set `edge_index` to `radius_graph(data.pos, ...)`, with the arguments of PyG's transform."""

    def __init__(
        self,
        r: float,
        loop: bool = False,
        max_num_neighbors: int | None = 32,
        flow: str = "source_to_target",
        num_workers: int = 1,
    ) -> None:
        self.r, self.max_num_neighbors = check_radius(r, max_num_neighbors)
        self.loop, self.flow, self.num_workers = loop, flow, num_workers

    def forward(self, data: Data) -> Data:
        arguments = self.r, data.batch, self.loop, self.max_num_neighbors, self.flow, self.num_workers
        return _with_graph(data, radius_graph(_positions(data), *arguments))

    def __repr__(self) -> str:
        return f"RadiusGraph(r={self.r})"


class VoxelSubsample(BaseTransform):
    """Keep the first point of each voxel, with its attributes and the edges among the points kept.

    Args:
        voxel_size: A voxel's side.
        origin: As in `VoxelPool`.
    """

    def __init__(self, voxel_size: float, *, origin: Origin = None) -> None:
        self.voxel_size, self.origin = check_length("voxel_size", voxel_size), check_origin(origin)

    def forward(self, data: Data) -> Data:
        _refuse_batch(data)
        return _renumbered(
            data, voxelize(_positions(data), self.voxel_size, data.batch, self.origin).first.sort().values
        )

    def __repr__(self) -> str:
        return f"VoxelSubsample({self.voxel_size})"


class SpatialSort(BaseTransform):
    """Reorder the points along a curve, so that neighbours lie close in memory. Attributes and edges follow.

    Args:
        order: As in `curve_order`.
    """

    def __init__(self, order: str = "hilbert") -> None:
        self.order = check_order(order)

    def forward(self, data: Data) -> Data:
        _refuse_batch(data)
        return _renumbered(data, curve_order(_positions(data), data.batch, self.order))

    def __repr__(self) -> str:
        return f"SpatialSort({self.order!r})"


class RandomCrop(BaseTransform):
    """Keep the points nearest to a random one, in their order. Attributes and edges follow.

    Args:
        num_points: Points to keep. A smaller cloud is kept whole.
        dims: The crop is a square or cube in this many leading coordinates: 2 for terrain, 3 for rooms and objects.

    Example:
        >>> RandomCrop(100)(Data(pos=torch.rand(1000, 3)))
        Data(pos=[100, 3])
    """

    def __init__(self, num_points: int, dims: int = 2) -> None:
        self.num_points, self.dims = check_count("num_points", num_points), check_count("dims", dims)

    def forward(self, data: Data) -> Data:
        _refuse_batch(data)
        pos = check_points("pos", _positions(data)).detach()[:, : self.dims]
        if len(pos) <= self.num_points:
            return data
        reach = (pos - pos[torch.randint(len(pos), ())]).abs_().amax(1)
        return _renumbered(data, reach.topk(self.num_points, largest=False, sorted=False).indices.sort().values)

    def __repr__(self) -> str:
        return f"RandomCrop({self.num_points})"


class RemoveNoise(BaseTransform):
    """Drop the points that `terrain.find_noise` marks, with its arguments. Attributes and edges follow."""

    def __init__(self, gap: float = 1.0, max_share: float = 0.01) -> None:
        self.gap, self.max_share = check_length("gap", gap), check_probability("max_share", max_share)

    def forward(self, data: Data) -> Data:
        _refuse_batch(data)
        return _renumbered(data, (~find_noise(_positions(data), self.gap, self.max_share)).nonzero()[:, 0])

    def __repr__(self) -> str:
        return f"RemoveNoise(gap={self.gap})"


class HeightAboveGround(BaseTransform):
    """Add `terrain.height_above_ground`, with its arguments, as the last column of `x`.

    Args:
        attr_name: Store the `(N,)` heights under this name instead.
    """

    def __init__(self, cell_size: float = 1.0, max_object_size: float = 40.0, attr_name: str | None = None) -> None:
        self.cell_size, self.attr_name = check_length("cell_size", cell_size), attr_name
        self.max_object_size = check_length("max_object_size", max_object_size)

    def forward(self, data: Data) -> Data:
        _refuse_batch(data)
        height = height_above_ground(_positions(data), self.cell_size, self.max_object_size)
        if self.attr_name is not None:
            data[self.attr_name] = height
        elif data.x is None:
            data.x = height[:, None]
        else:
            data.x = torch.column_stack([data.x, height.to(data.x.dtype) if data.x.is_floating_point() else height])
        return data

    def __repr__(self) -> str:
        return f"HeightAboveGround(cell_size={self.cell_size})"
