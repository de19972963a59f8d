"""Search and sampling in plain tensor operations: what the kernels must equal, and what runs without them."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from pointgraph.checks import check_edge_count
from pointgraph.clouds import Layout

_QUERIES_AT_ONCE = 64


def _clouds(layout: Layout) -> Iterator[Tensor]:
    """The rows of each cloud."""
    for first, last in pairwise(layout.ptr.tolist()):
        yield layout.rows_at(torch.arange(first, last, device=layout.ptr.device))


def _squared_length(offsets: Tensor) -> Tensor:
    """Summed axis by axis, so that a bound on each axis is a bound on the rounded sum."""
    return sum((axis.square() for axis in offsets.unbind(-1)), start=offsets.new_zeros(()))


def nearest(
    points: Tensor, layout: Layout, queries: Tensor | None, query_layout: Layout, cap: int, limit: float
) -> Tensor:
    """`(2, E)` pairs of each query and its `cap` nearest points within the squared distance `limit`.

    Without `queries` the points ask, and each comes first in its own list. Queries should be laid out along a curve.
    """
    pairs, count = [layout.ptr.new_empty(2, 0)], 0
    for rows, query_rows in zip(_clouds(layout), _clouds(query_layout), strict=True):
        cloud = points[rows]
        for asking in query_rows.split(_QUERIES_AT_ONCE) if len(rows) and len(query_rows) else ():
            here = (points if queries is None else queries)[asking]
            low, high = here.aminmax(dim=0)
            reach = _squared_length(torch.maximum(cloud - low, high - cloud)).kthvalue(min(cap, len(rows))).values
            near = rows[_squared_length(cloud - cloud.clamp(low, high)) <= reach.clamp(max=limit)]
            distances = _squared_length(here[:, None] - points[near])
            if queries is None:
                distances.masked_fill_(asking[:, None] == near, -1)
            distances, order = distances.sort(stable=True)
            query, rank = (distances[:, :cap] < limit).nonzero().unbind(1)
            pairs.append(torch.stack([asking[query], near[order[query, rank]]]))
            check_edge_count(count := count + len(query), 20, points.device, "ask for fewer neighbours")
    edges = torch.cat(pairs, dim=1)
    return edges[:, edges[0].argsort(stable=True)]


def farthest_points(points: Tensor, layout: Layout, first_rows: Tensor, counts: Tensor) -> Tensor:
    """`counts[b]` rows of each cloud `b`, starting from `first_rows[b]`. Ties go to the lowest row."""
    taken = []
    for rows, first, count in zip(_clouds(layout), first_rows, counts.tolist(), strict=True):
        cloud, gaps = (
            points[rows],
            torch.where(rows == first, torch.inf, torch.finfo(points.dtype).max * points.new_ones(())),
        )
        for _ in range(count):
            taken.append(rows[chosen := gaps.argmax()])
            gaps = gaps.minimum(_squared_length(cloud - cloud[chosen])).index_fill_(0, chosen, -1)
    return torch.stack(taken)
