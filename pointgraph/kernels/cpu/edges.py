"""Checking an edge list and grouping it by node."""

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from pointgraph.kernels import Adjacency
from pointgraph.kernels.cpu.runtime.jit import Kernel
from pointgraph.kernels.memory import empty

_EDGES_PER_TASK = 2**14
_BAD, _UNSORTED = range(2)


@Kernel
def _narrow(
    start: int,
    stop: int,
    edge_index: ndarray,
    num_sources: int,
    source_batch: ndarray | None,
    target_batch: ndarray | None,
    edges: ndarray,
    ptr: ndarray,
    edge_id: ndarray,
    findings: ndarray,
) -> None:
    """Check and copy the edges. If they turn out sorted by target, as searches leave them, they are grouped too."""
    span, num_targets = range(np.uint64(start), np.uint64(stop)), len(ptr) - 1
    bad: bool | np.bool_ = False
    for edge in span:  # Read as unsigned, a negative index is out of range too.
        source, target = np.uint64(np.int64(edge_index[0, edge])), np.uint64(np.int64(edge_index[1, edge]))
        bad |= (source >= np.uint64(num_sources)) | (target >= np.uint64(num_targets))
        edges[0, edge], edges[1, edge], edge_id[edge] = source, target, edge
    if source_batch is not None and target_batch is not None and not bad:
        for edge in span:
            bad |= source_batch[np.uint32(edges[0, edge])] != target_batch[np.uint32(edges[1, edge])]
    node = max(int(edge_index[1, start - 1]), -1) if start else -1  # Another task checks that edge.
    unsorted = edges[1, start] < node
    for edge in range(np.uint64(start + 1), np.uint64(stop)):
        unsorted |= edges[1, edge] < edges[1, edge - np.uint64(1)]
    if bad or unsorted:
        findings[_BAD if bad else _UNSORTED] = True
        return
    for edge in span:
        while node < edges[1, edge]:
            node += 1
            ptr[node] = edge
    if stop == len(edge_id):
        ptr[node + 1 :].fill(stop)


@Kernel
def _group(edges: ndarray, side: int, ptr: ndarray, neighbor: ndarray, edge_id: ndarray) -> None:
    """A stable counting sort."""
    owner, other, count = edges[side], edges[1 - side], np.uint64(edges.shape[1])
    ptr.fill(0)
    for edge in range(count):
        ptr[np.uint32(owner[edge] + 1)] += 1
    total = 0
    for node in range(1, len(ptr)):  # `ptr[n + 1]` becomes node n's first free slot, and ends as its bound.
        total, ptr[node] = total + ptr[node], total
    for edge in range(count):
        slot = np.uint32(ptr[np.uint32(owner[edge] + 1)])
        ptr[np.uint32(owner[edge] + 1)] = slot + 1
        neighbor[slot], edge_id[slot] = other[edge], edge


def prepare(
    edge_index: Tensor, num_sources: int, num_targets: int, source_batch: Tensor | None, target_batch: Tensor | None
) -> tuple[Tensor, Adjacency] | None:
    """An int32 copy of `edge_index` and its grouping by target; `None` if an edge is out of range or joins clouds."""
    count, findings = edge_index.shape[1], np.zeros(2, np.bool_)
    edges, ptr, edge_id = np.empty((2, count), np.int32), np.empty(num_targets + 1, np.int32), np.empty(count, np.int32)
    _narrow.parallel(
        count, _EDGES_PER_TASK, edge_index, num_sources, source_batch, target_batch, edges, ptr, edge_id, findings
    )
    if findings[_BAD]:
        return None
    neighbor = edges[0]
    if not count or findings[_UNSORTED]:
        _group(edges, 1, ptr, neighbor := np.empty(count, np.int32), edge_id)
    return torch.from_numpy(edges), Adjacency._make(map(torch.from_numpy, (ptr, neighbor, edge_id)))


def group(edges: Tensor, side: int, num_nodes: int) -> Adjacency:
    """Checked int32 `edges`, grouped by the node in row `side`."""
    adjacency = Adjacency(*[empty((size,), edges) for size in (num_nodes + 1, edges.shape[1], edges.shape[1])])
    _group(edges, side, *adjacency)
    return adjacency
