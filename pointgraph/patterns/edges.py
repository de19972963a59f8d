"""Checking and sorting edge lists. Both are operators, so that a compiled graph can hold them."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric import EdgeIndex

from pointgraph import kernels
from pointgraph.checks import INDEX_DTYPES, MAX_INDEX, describe
from pointgraph.kernels import Adjacency
from pointgraph.modes import is_traced, is_transformed


def read_edge_index(name: str, edge_index: object) -> Tensor:
    """`edge_index` as a plain tensor, once its type and shape are right."""
    if not isinstance(edge_index, Tensor) or edge_index.dtype not in INDEX_DTYPES or edge_index.layout != torch.strided:
        raise TypeError(f"`{name}` must be an int64 or int32 edge_index of shape (2, E), got {describe(edge_index)}")
    if edge_index.dim() != 2 or edge_index.shape[0] != 2:
        if edge_index.dim() == 1:
            fix = "if it holds cloud ids, pass it as `batch`"
        elif edge_index.dim() == 2 and edge_index.shape[1] == 2:
            fix = "transpose it with `.t()`"
        else:
            fix = "a dense mask must be bool or float"
        raise ValueError(f"`{name}` must have shape (2, E) as an edge_index, got {tuple(edge_index.shape)}; {fix}")
    return edge_index.as_tensor() if isinstance(edge_index, EdgeIndex) else edge_index


def _prepared_edges(
    edge_index: Tensor, num_sources: int, num_targets: int, source_batch: Tensor | None, target_batch: Tensor | None
) -> tuple[Tensor, Adjacency]:
    """An int32 copy of `edge_index`, whose edges are in range and stay within their clouds, grouped by target."""
    if max(num_sources, num_targets, edge_index.shape[1]) >= MAX_INDEX:
        raise ValueError(f"a graph must have fewer than {MAX_INDEX:,} nodes and edges, the limit of 32-bit indices")
    if edge_index.is_cpu and not is_transformed():
        prepared = kernels.cpu.edges.prepare(edge_index, num_sources, num_targets, source_batch, target_batch)
        if prepared is not None:
            return prepared
    if edge_index.shape[1] and not edge_index.is_meta:
        _raise_on_bad_edge(edge_index, (num_sources, num_targets), source_batch, target_batch)
    edges = edge_index.to(torch.int32, copy=True, memory_format=torch.contiguous_format)
    return edges, Adjacency(*sort_edges(edges, 1, num_targets))


def _raise_on_bad_edge(
    edge_index: Tensor, counts: tuple[int, int], source_batch: Tensor | None, target_batch: Tensor | None
) -> None:
    extremes = torch.stack(edge_index.aminmax(dim=1), dim=1).tolist()
    for row, ((lowest, highest), count) in enumerate(zip(extremes, counts, strict=True)):
        if lowest < 0 or highest >= count:
            raise IndexError(
                f"`edge_index` row {row} holds index {lowest if lowest < 0 else highest}, out of range for {count} "
                "points; build the graph from the points that you pass"
            )
    if source_batch is not None and target_batch is not None:
        sources, targets = source_batch[edge_index[0]], target_batch[edge_index[1]]
        if len(crossing := (sources != targets).nonzero()):
            first = int(crossing[0])
            raise ValueError(
                f"`edge_index` has {len(crossing)} edges between different clouds, the first being edge {first}, from "
                f"cloud {int(sources[first])} to cloud {int(targets[first])}; pass `batch` when you build the graph"
            )


def _grouped_edges(edges: Tensor, side: int, num_nodes: int) -> tuple[Tensor, Tensor, Tensor]:
    """The `Adjacency` of checked `edges`, grouped by the node in row `side`."""
    if edges.is_cpu and not is_transformed():
        return kernels.cpu.edges.group(edges, side, num_nodes)
    return sort_edges(edges, side, num_nodes)


def sort_edges(edges: Tensor, side: int, num_nodes: int) -> tuple[Tensor, Tensor, Tensor]:
    """`grouped_edges` in plain tensor operations."""
    owners, order = edges[side].sort(stable=True)
    bounds = torch.arange(num_nodes + 1, dtype=torch.int32, device=edges.device)
    return torch.searchsorted(owners, bounds, out_int32=True), edges[1 - side][order], order.int()


@torch.library.custom_op("pointgraph::prepared_edges", mutates_args=())
def _prepared_edges_op(
    edge_index: Tensor, num_sources: int, num_targets: int, source_batch: Tensor | None, target_batch: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    edges, (ptr, neighbor, edge_id) = _prepared_edges(edge_index, num_sources, num_targets, source_batch, target_batch)
    return edges, ptr, neighbor.clone(), edge_id  # An operator's results must not share memory.


def _fake_adjacency(edges: Tensor, _: int, num_nodes: int) -> tuple[Tensor, ...]:
    return tuple(edges.new_empty(size, dtype=torch.int32) for size in (num_nodes + 1, edges.shape[1], edges.shape[1]))


_prepared_edges_op.register_fake(
    lambda edges, *sizes: (edges.new_empty(edges.shape, dtype=torch.int32), *_fake_adjacency(edges, *sizes[:2]))
)
_grouped_edges_op = torch.library.custom_op("pointgraph::grouped_edges", _grouped_edges, mutates_args=())
_grouped_edges_op.register_fake(_fake_adjacency)


def prepared_edges(edge_index: Tensor, *arguments: Any) -> tuple[Tensor, Adjacency]:
    """See `_prepared_edges`. Eager calls skip the dispatcher, which costs more than a small graph does."""
    if not is_traced():
        return _prepared_edges(edge_index, *arguments)
    edges, *adjacency = _prepared_edges_op(edge_index, *arguments)
    return edges, Adjacency(*adjacency)


def grouped_edges(edges: Tensor, side: int, num_nodes: int) -> Adjacency:
    """See `_grouped_edges`."""
    return Adjacency(*(_grouped_edges_op if is_traced() else _grouped_edges)(edges, side, num_nodes))
