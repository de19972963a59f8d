"""The search operator, which checks coordinates and chooses who looks for the neighbours."""

import math

import torch
from torch import Tensor

from pointgraph import kernels
from pointgraph.geometry import cluster, plain
from pointgraph.geometry.curves import sort_along_curve
from pointgraph.geometry.points import check_and_read, widest
from pointgraph.kernels.errors import KernelError
from pointgraph.kernels.operands import Layout, Search
from pointgraph.runtime.operators import index_operator, unknown_size


@index_operator(lambda points, *_: [points.new_empty(2, unknown_size(), dtype=torch.long)])
def search(
    points: Tensor,
    ptr: Tensor,
    order: Tensor | None,
    queries: Tensor | None,
    query_ptr: Tensor,
    query_order: Tensor | None,
    cap: int,
    r: float | None,
    cosine: bool,
    backend: str,
    workers: int,
    loop: bool,
    query_side: int,
    name: str,
) -> list[Tensor]:
    """Edges between each query, in row `query_side`, and its nearest `cap` points within `r`.

    Without `queries`, the points ask. `name` is the caller's for them.
    """
    points, queries = widest(points), None if queries is None else widest(queries)
    unchecked = {name: points} if queries is None else {name: points, "y": queries}

    def read(scalar: Tensor) -> int:
        (value,) = check_and_read(unchecked, scalar)
        unchecked.clear()
        return int(value)

    if not all(map(len, unchecked.values())):
        check_and_read(unchecked)
        return [ptr.new_empty(2, 0)]
    clouds = max(len(ptr), len(query_ptr)) - 1
    layout = Layout(_with_empty_clouds(ptr, clouds), order)
    query_layout = Layout(_with_empty_clouds(query_ptr, clouds), query_order)
    if cosine:
        points, queries = _directions(points), None if queries is None else _directions(queries)
    request = Search(
        points, layout, queries, query_layout, cap, math.inf if r is None else r * r, loop, query_side, read
    )
    return [cluster.search(request, r, workers) if backend == "torch_cluster" else _builtin_search(request)]


def _with_empty_clouds(ptr: Tensor, clouds: int) -> Tensor:
    return ptr if len(ptr) > clouds else torch.cat([ptr, ptr[-1:].expand(clouds + 1 - len(ptr))])


def _along_curves(request: Search) -> Search:
    def arranged(pos: Tensor, layout: Layout) -> Layout:
        return Layout(layout.ptr, sort_along_curve(pos[:, :3], layout, "hilbert", exact=False))

    layout = arranged(request.points, request.layout)
    query_layout = layout if request.queries is None else arranged(request.queries, request.query_layout)
    return request._replace(layout=layout, query_layout=query_layout)


def _builtin_search(request: Search) -> Tensor:
    points, queries = request.points, request.queries
    if kernel := kernels.find(kernels.neighbors, points):
        try:
            if (edges := kernel.search(_along_curves(request) if kernel.NEEDS_CURVE_ORDER else request)) is not None:
                return edges
        except KernelError as error:
            error.warn()
    # What a device has no kernel for goes to the CPU's, which is exact and takes linear memory.
    if points.device.type != "cpu":
        request.read(request.layout.ptr[0])
        on_host = request._replace(
            points=points.cpu().double(),
            layout=request.layout.cpu(),
            queries=None if queries is None else queries.cpu().double(),
            query_layout=request.query_layout.cpu(),
        )
        return _builtin_search(on_host).to(points.device)
    return plain.search(_along_curves(request)._replace(layout=request.layout))


def _directions(points: Tensor) -> Tensor:
    """Unit vectors, which distance ranks as angle does. Zero vectors get an axis of their own, square to the rest."""
    norms = points.norm(dim=1, keepdim=True)
    return torch.cat([points / norms.masked_fill(norms == 0, 1), norms == 0], dim=1)
