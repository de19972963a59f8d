"""A prepared graph."""

from collections.abc import Mapping

import torch
from torch import Tensor

from pointgraph.inputs.clouds import Clouds
from pointgraph.kernels import Adjacency
from pointgraph.patterns.base import Pattern, copy_pair
from pointgraph.patterns.edges import group_edges, prepare_edges, read_edge_index
from pointgraph.runtime.checks import check_count, check_device, check_length
from pointgraph.runtime.devices import outside_inference_mode
from pointgraph.runtime.modes import has_values, is_exporting

Ids = Tensor | tuple[Tensor | None, Tensor | None] | None


class Graph(Pattern):
    """An `edge_index`, checked and sorted once. Row 1 attends to row 0.

    The graph is used as given: no self-loops are added, and a repeated edge counts each time.

    Args:
        edge_index: `(2, E)` integers, in any order.
        num_nodes: Number of points, or `(sources, targets)` for a bipartite graph.
        batch: Cloud ids, or `(source ids, target ids)`. An edge between two clouds is an error.
        cutoff: Fade each edge's weight to zero as its length reaches this, as `Radius(smooth=True)` does. Layers then
            need `pos`.

    Example:
        >>> Graph(torch.tensor([[0, 1, 2], [1, 1, 2]]), num_nodes=3)
        Graph(sources=3, targets=3, edges=3)
    """

    _most_sources: int | None = None
    """A bound on the edges into one target, if one is known."""

    @outside_inference_mode
    def __init__(
        self, edge_index: Tensor, num_nodes: int | tuple[int, int], batch: Ids = None, *, cutoff: float | None = None
    ) -> None:
        self.cutoff = None if cutoff is None else check_length("cutoff", cutoff)
        edge_index = read_edge_index("edge_index", edge_index)
        self._prepare(edge_index, *_read_clouds(num_nodes, batch, edge_index.device), searched_cap=None)
        if self._by_target is not None and not edge_index.is_cpu and has_values(edge_index) and self.num_edges:
            self._most_sources = int(self._by_target.ptr.diff().max())  # One wait now can save each layer a launch.

    def _prepare(self, edge_index: Tensor, sources: Clouds, targets: Clouds, searched_cap: int | None) -> None:
        super().__init__(targets, sources)
        check_device("edge_index", edge_index, targets.device)
        self._by_target: Adjacency | None = None
        self._by_source: Adjacency | None = None
        self._most_sources = searched_cap
        if is_exporting():
            self._edges = edge_index
            return
        is_searched = searched_cap is not None
        needs_ids = not is_searched and not (sources.is_single and targets.is_single)
        source_batch, target_batch = (sources.batch, targets.batch) if needs_ids else (None, None)
        self._edges, *by_target = prepare_edges(
            edge_index, sources.num_rows, targets.num_rows, source_batch, target_batch, is_searched
        )
        self._by_target = Adjacency(*by_target)

    @property
    def edge_index(self) -> Tensor:
        """A copy of the edges, in the order given."""
        return self._edges.long()

    @property
    def num_edges(self) -> int:
        """Number of edges."""
        return self._edges.shape[1]

    def _on_device(self, device: torch.device) -> "Graph":
        sources, targets = copy_pair(self.key_clouds, self.query_clouds, device)
        graph = graph_between(self._edges.to(device), targets, sources)
        graph.cutoff, graph._most_sources = self.cutoff, self._most_sources
        return graph

    def tensors(self) -> dict[str, Tensor]:
        return {"edge_index": self.edge_index, "batch": self.query_clouds.batch.clone()}

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> "Graph":
        clouds = Clouds(batch := tensors["batch"], batch.shape[0], batch.device)
        graph = graph_between(tensors["edge_index"], clouds, clouds)
        graph.cutoff = self.cutoff
        return graph

    def _transpose(self) -> Adjacency:
        """The edges grouped by source, for backward. Kernels trust this and `_by_target`: never hand them out."""
        if not torch.compiler.is_compiling() and self._by_source is not None:
            return self._by_source
        by_source = Adjacency(*group_edges(self._edges, 0, self.key_clouds.num_rows))
        if has_values(self._edges):  # In a traced call, keeping it would change the graph and so recompile.
            self._by_source = by_source
        return by_source

    def _stays_within(self, query_batch: Tensor, key_batch: Tensor) -> Tensor:
        return (key_batch.index_select(0, self._edges[0]) == query_batch.index_select(0, self._edges[1])).all()

    def __repr__(self) -> str:
        return (
            f"Graph(sources={self.key_clouds.num_rows}, targets={self.query_clouds.num_rows}, edges={self.num_edges})"
        )


def graph_between(
    edge_index: object, query_clouds: Clouds, key_clouds: Clouds, searched_cap: int | None = None
) -> Graph:
    """A `Graph` over clouds that have been read already. Edges from our own search come with its cap."""
    graph = Graph.__new__(Graph)
    graph._prepare(read_edge_index("edge_index", edge_index), key_clouds, query_clouds, searched_cap)
    return graph


def _read_clouds(num_nodes: object, batch: object, device: torch.device) -> tuple[Clouds, Clouds]:
    """The sources' and the targets' clouds."""
    counts, batches = (tuple(value) if isinstance(value, (tuple, list)) else (value,) for value in (num_nodes, batch))
    if len(counts) not in (1, 2) or len(batches) not in (1, 2):
        raise ValueError("`num_nodes` and `batch` must each be one value or a (sources, targets) pair")
    sources = targets = Clouds(batches[0], check_count("num_nodes", counts[0], 0), device)
    if len(counts) == 2 or len(batches) == 2:
        targets = Clouds(batches[-1], check_count("num_nodes", counts[-1], 0), device)
    sources.check(may_wait=True)
    targets.check(may_wait=True)
    return copy_pair(sources, targets, device)
