"""Search and sampling in plain tensor operations: what the kernels must equal, and what runs without them."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from pointgraph.kernels.operands import Layout, Sampling, Search

_QUERIES_AT_ONCE = 64


def _clouds(layout: Layout) -> Iterator[Tensor]:
    """The rows of each cloud."""
    for first, last in pairwise(layout.ptr.tolist()):
        yield layout.rows_at(torch.arange(first, last, device=layout.ptr.device))


def _squared_length(offsets: Tensor) -> Tensor:
    """Summed axis by axis, so that a bound on each axis is a bound on the rounded sum."""
    return sum((axis.square() for axis in offsets.unbind(-1)), start=offsets.new_zeros(()))


def search(request: Search) -> Tensor:
    """The edges. Each step takes queries that lie near each other, and only the points that could be theirs."""
    points, layout, queries, query_layout, cap, limit = request[:6]
    drops_self = queries is None and not request.loop
    cap = min(cap, request.read(layout.ptr.diff().max())) + drops_self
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
            request.check_size(count := count + len(query))
    edges = torch.cat(pairs, dim=1)
    edges = edges[:, edges[0] != edges[1]] if drops_self else edges
    edges = edges[:, edges[0].argsort(stable=True)]
    return edges.flip(0) if request.query_side else edges


def farthest_points(request: Sampling) -> Tensor:
    """The rows."""
    points, taken = request.points, []
    for rows, start, count in zip(
        _clouds(request.layout), request.starts.tolist(), request.counts.tolist(), strict=True
    ):
        cloud, gaps = points[rows], points.new_full(rows.shape, torch.finfo(points.dtype).max)
        gaps[start : start + 1] = torch.inf
        for _ in range(count):
            taken.append(rows[chosen := gaps.argmax()])
            gaps = gaps.minimum(_squared_length(cloud - cloud[chosen])).index_fill_(0, chosen, -1)
    return torch.stack(taken)
