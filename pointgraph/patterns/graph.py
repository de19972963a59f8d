"""A prepared graph."""

from typing import cast

import torch
from torch import Tensor

from pointgraph.checks import check_count, check_device
from pointgraph.clouds import Clouds
from pointgraph.kernels import Adjacency
from pointgraph.modes import has_values, is_exporting
from pointgraph.patterns.base import Pattern, copy_pair
from pointgraph.patterns.edges import group_edges, prepare_edges, read_edge_index

Ids = Tensor | tuple[Tensor | None, Tensor | None] | tuple[Clouds, Clouds] | None


class Graph(Pattern):
    """An `edge_index`, checked and sorted once. Row 1 attends to row 0.

    The graph is used as given: no self-loops are added, and a repeated edge counts each time.

    Args:
        edge_index: `(2, E)` integers, in any order.
        num_nodes: Number of points, or `(sources, targets)` for a bipartite graph.
        batch: Cloud ids, or `(source ids, target ids)`. An edge between two clouds is an error.

    Example:
        >>> Graph(torch.tensor([[0, 1, 2], [1, 1, 2]]), num_nodes=3)
        Graph(sources=3, targets=3, edges=3)
    """

    def __init__(self, edge_index: Tensor, num_nodes: int | tuple[int, int], batch: Ids = None) -> None:
        edge_index = read_edge_index("edge_index", edge_index)
        sources, targets = _read_clouds(num_nodes, batch, edge_index.device)
        super().__init__(targets, sources)
        check_device("edge_index", edge_index, targets.device)
        self._by_target: Adjacency | None = None
        self._by_source: Adjacency | None = None
        if is_exporting():
            self._edges = edge_index
            return
        batches = (None, None) if sources.is_single and targets.is_single else (sources.batch, targets.batch)
        self._edges, *by_target = prepare_edges(edge_index, sources.num_rows, targets.num_rows, *batches)
        self._by_target = Adjacency(*by_target)

    @property
    def edge_index(self) -> Tensor:
        """A copy of the edges, in the order given."""
        return self._edges.long()

    @property
    def num_edges(self) -> int:
        """Number of edges."""
        return self._edges.shape[1]

    def to(self, device: torch.device | str) -> "Graph":
        sources, targets = copy_pair(self.key_clouds, self.query_clouds, device)
        return graph_between(self._edges.to(device), targets, sources)

    def _transpose(self) -> Adjacency:
        """The edges grouped by source, for backward. Kernels trust this and `_by_target`: never hand them out."""
        if not has_values(self._edges):  # Remembering it would change the graph between calls, and so recompile.
            return Adjacency(*group_edges(self._edges, 0, self.key_clouds.num_rows))
        if self._by_source is None:
            self._by_source = Adjacency(*group_edges(self._edges, 0, self.key_clouds.num_rows))
        return self._by_source

    def _stays_within(self, query_batch: Tensor, key_batch: Tensor) -> Tensor:
        return (key_batch.index_select(0, self._edges[0]) == query_batch.index_select(0, self._edges[1])).all()

    def __repr__(self) -> str:
        return (
            f"Graph(sources={self.key_clouds.num_rows}, targets={self.query_clouds.num_rows}, edges={self.num_edges})"
        )


def graph_between(edge_index: object, query_clouds: Clouds, key_clouds: Clouds) -> Graph:
    """A `Graph` over clouds that have been read already."""
    return Graph(cast(Tensor, edge_index), (key_clouds.num_rows, query_clouds.num_rows), (key_clouds, query_clouds))


def _read_clouds(num_nodes: object, batch: object, device: torch.device) -> tuple[Clouds, Clouds]:
    """The sources' and the targets' clouds."""
    if isinstance(batch, tuple) and len(batch) == 2 and isinstance(batch[0], Clouds):
        return batch[0], batch[1]
    counts, batches = (tuple(value) if isinstance(value, (tuple, list)) else (value,) for value in (num_nodes, batch))
    if len(counts) not in (1, 2) or len(batches) not in (1, 2):
        raise ValueError("`num_nodes` and `batch` must each be one value or a (sources, targets) pair")
    sources = targets = Clouds(batches[0], check_count("num_nodes", counts[0], 0), device)
    if len(counts) == 2 or len(batches) == 2:
        targets = Clouds(batches[-1], check_count("num_nodes", counts[-1], 0), device)
    sources.check(may_wait=True)
    targets.check(may_wait=True)
    return copy_pair(sources, targets, device)
