"""Checking and sorting edge lists."""

import torch
from torch import Tensor
from torch_geometric import EdgeIndex

from pointgraph import kernels
from pointgraph.inputs.clouds import Clouds
from pointgraph.runtime.checks import INDEX_DTYPES, MAX_INDEX, describe
from pointgraph.runtime.operators import index_operator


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


def _fake_groups(edges: Tensor, side: int, num_nodes: int) -> list[Tensor]:
    return [edges.new_empty(size, dtype=torch.int32) for size in (num_nodes + 1, edges.shape[1], edges.shape[1])]


@index_operator(
    lambda edges, *sizes: [edges.new_empty(edges.shape, dtype=torch.int32), *_fake_groups(edges, *sizes[:2])]
)
def prepare_edges(
    edge_index: Tensor,
    num_sources: int,
    num_targets: int,
    source_batch: Tensor | None,
    target_batch: Tensor | None,
    is_searched: bool,
) -> list[Tensor]:
    """An int32 copy of `edge_index`, once it is in range and stays within clouds, then its `Adjacency` by target.

    What our own search has just returned is known to be right, and sorted by target.
    """
    if max(num_sources, num_targets, edge_index.shape[1]) >= MAX_INDEX:
        raise ValueError(f"a graph must have fewer than {MAX_INDEX:,} nodes and edges, the limit of 32-bit indices")
    kernel = kernels.find(kernels.edges, edge_index)
    if prepared := kernel and kernel.prepare(edge_index, num_sources, num_targets, source_batch, target_batch):
        return [prepared[0], *prepared[1]]
    is_sorted = is_searched
    if not is_searched and not edge_index.is_meta:
        is_sorted = _check_edges(edge_index, (num_sources, num_targets), source_batch, target_batch)
    edges = edge_index.to(torch.int32, copy=True, memory_format=torch.contiguous_format)
    if not is_sorted:
        return [edges, *group_edges(edges, 1, num_targets)]
    return [
        edges,
        _bounds(edges[1], num_targets),
        edges[0],
        torch.arange(edges.shape[1], dtype=torch.int32, device=edges.device),
    ]


def _check_edges(
    edge_index: Tensor, counts: tuple[int, int], source_batch: Tensor | None, target_batch: Tensor | None
) -> bool:
    """Raise on a bad edge or cloud id, and tell whether the edges are sorted by target, all in one wait."""
    if not edge_index.shape[1] or not min(counts):
        findings = [edge_index.new_full((), edge_index.shape[1] > 0, dtype=torch.bool)] * 2
    else:
        sides = [side.clamp(0, count - 1) for side, count in zip(edge_index, counts, strict=True)]
        is_bad = (sides[0] != edge_index[0]) | (sides[1] != edge_index[1])
        if source_batch is not None and target_batch is not None:
            is_bad |= source_batch[sides[0]] != target_batch[sides[1]]
        findings = [is_bad.any(), (sides[1][1:] < sides[1][:-1]).any()]
    batches = [batch for batch in (source_batch, target_batch) if batch is not None]
    has_bad_edge, is_unsorted, *are_negative = torch.stack(
        [*findings, *[(batch < 0).any() for batch in batches]]
    ).tolist()
    for batch in batches if any(are_negative) else ():
        Clouds(batch, len(batch), batch.device).check(may_wait=True)
    if has_bad_edge:
        _raise_on_bad_edge(edge_index, counts, source_batch, target_batch)
    return not is_unsorted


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


@index_operator(_fake_groups, syncs=False)
def group_edges(edges: Tensor, side: int, num_nodes: int) -> list[Tensor]:
    """The `Adjacency` of checked `edges`, grouped by the node in row `side`."""
    if kernel := kernels.find(kernels.edges, edges):
        return [*kernel.group(edges, side, num_nodes)]
    owners, order = edges[side].sort(stable=True)
    return [_bounds(owners, num_nodes), edges[1 - side][order], order.int()]


def _bounds(owners: Tensor, num_nodes: int) -> Tensor:
    return torch.searchsorted(
        owners, torch.arange(num_nodes + 1, dtype=torch.int32, device=owners.device), out_int32=True
    )
