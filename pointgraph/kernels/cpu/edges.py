"""Checking an edge list and grouping it by node."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pointgraph.kernels import Adjacency
from pointgraph.kernels.cpu.jit import Kernel
from pointgraph.kernels.cpu.memory import empty

_EDGES_PER_TASK = 2**17


@Kernel
def _narrow(
    start: int, stop: int, edge_index: Any, num_sources: int, num_targets: int, source_batch: Any, target_batch: Any,
    edges: Any, faults: Any,
) -> None:  # fmt: skip
    span = range(np.uint64(start), np.uint64(stop))
    bad: Any = False
    for edge in span:  # Read as unsigned, a negative index is out of range too.
        source, target = np.uint64(np.int64(edge_index[0, edge])), np.uint64(np.int64(edge_index[1, edge]))
        bad |= (source >= np.uint64(num_sources)) | (target >= np.uint64(num_targets))
        edges[0, edge], edges[1, edge] = source, target
    if source_batch is not None and not bad:
        for edge in span:
            bad |= source_batch[np.uint32(edges[0, edge])] != target_batch[np.uint32(edges[1, edge])]
    if bad:
        faults[0] = True


@Kernel
def _group(owner: Any, other: Any, ptr: Any, neighbor: Any, edge_id: Any) -> None:
    """A stable counting sort, skipped if `owner` is sorted already, as searches leave it."""
    count = np.uint64(len(owner))
    unsorted = False
    for edge in range(np.uint64(1), count):
        unsorted |= owner[edge] < owner[edge - np.uint64(1)]
    ptr[:] = 0
    if not unsorted:
        for edge in range(count):
            ptr[np.uint32(owner[edge] + 1)] = edge + np.uint64(1)
        for node in range(1, len(ptr)):
            ptr[node] = max(ptr[node], ptr[node - 1])
        for edge in range(count):
            neighbor[edge], edge_id[edge] = other[edge], edge
        return
    for edge in range(count):
        ptr[np.uint32(owner[edge] + 1)] += 1
    total = 0
    for node in range(1, len(ptr)):  # `ptr[n + 1]` becomes node n's first free slot, and ends as its bound.
        total, ptr[node] = total + ptr[node], total
    for edge in range(count):
        slot = np.uint32(ptr[np.uint32(owner[edge] + 1)])
        ptr[np.uint32(owner[edge] + 1)] = slot + 1
        neighbor[slot], edge_id[slot] = other[edge], edge


def narrow(
    edge_index: Tensor, num_sources: int, num_targets: int, source_batch: Tensor | None, target_batch: Tensor | None
) -> Tensor | None:
    """An int32 copy of `edge_index`, or `None` if an edge is out of range or joins two clouds."""
    edges = empty((2, edge_index.shape[1]), torch.int32)
    faults = np.zeros(1, np.bool_)
    _narrow.parallel(
        edges.shape[1], _EDGES_PER_TASK, edge_index, num_sources, num_targets, source_batch, target_batch, edges, faults
    )
    return None if faults[0] else edges


def group(edges: Tensor, side: int, num_nodes: int) -> Adjacency:
    """Checked int32 `edges`, grouped by the node in row `side`."""
    ends = edges.numpy()
    adjacency = Adjacency(*(empty((size,), torch.int32) for size in (num_nodes + 1, ends.shape[1], ends.shape[1])))
    _group(ends[side], ends[1 - side], *adjacency)
    return adjacency
