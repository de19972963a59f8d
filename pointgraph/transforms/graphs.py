"""Transforms that set the edges."""

from torch_geometric.data import Data
from torch_geometric.transforms import BaseTransform
from torch_geometric.utils import to_undirected

from pointgraph.geometry import knn_graph, radius_graph
from pointgraph.geometry.neighbors import check_radius
from pointgraph.runtime.checks import check_count
from pointgraph.transforms.attributes import positions, replace_graph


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
        edge_index = knn_graph(positions(data), self.k, data.batch, self.loop, self.flow, self.cosine, self.num_workers)
        return replace_graph(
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
        return replace_graph(data, radius_graph(positions(data), *arguments))

    def __repr__(self) -> str:
        return f"RadiusGraph(r={self.r})"
