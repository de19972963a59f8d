"""Exact neighbour search, with `torch_cluster`'s arguments and layout."""

import math
from numbers import Real

import torch
from torch import Tensor

from pointgraph import kernels
from pointgraph.checks import MAX_INDEX, check_count, check_device, check_edge_count, describe
from pointgraph.clouds import Clouds, Layout
from pointgraph.geometry import cluster
from pointgraph.geometry.curves import sort_along_curve
from pointgraph.geometry.points import on_values, read_points

_COUNT_FIRST_ABOVE = 64  # Past this cap, counting a radius's points costs less than reserving room for the cap.


def knn(
    x: Tensor,
    y: Tensor,
    k: int,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
    *,
    backend: str = "builtin",
) -> Tensor:
    """For each point of `y`, find the `k` nearest points of `x` in the same cloud.

    Args:
        x: `(N, D)` points to choose from.
        y: `(M, D)` queries.
        k: Neighbours for each query. A smaller cloud gives all of its points.
        batch_x: `(N,)` cloud ids, in any order.
        batch_y: `(M,)` cloud ids, in any order.
        cosine: Rank by angle instead of distance.
        num_workers: Threads for `torch_cluster`. The built-in search follows `torch.get_num_threads()`.
        batch_size: Number of clouds, if known.
        backend: `"builtin"` or `"torch_cluster"`.

    Returns:
        `(2, E)` pairs with the query in row 0, ordered by query, then by distance, then by row of `x`.

    Example:
        >>> knn(torch.tensor([[0.0], [1.0], [5.0]]), torch.tensor([[4.0]]), k=2).tolist()
        [[0, 0], [2, 1]]
    """
    return _pairs(x, y, batch_x, batch_y, batch_size, check_count("k", k), None, cosine, backend, num_workers)


def knn_graph(
    x: Tensor,
    k: int,
    batch: Tensor | None = None,
    loop: bool = False,
    flow: str = "source_to_target",
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
    *,
    backend: str = "builtin",
) -> Tensor:
    """Link each point to its `k` nearest in the same cloud. Arguments not listed are those of `knn`.

    Args:
        x: `(N, D)` points.
        k: Neighbours for each point.
        loop: Make each point the first of its own `k` neighbours.
        flow: `"source_to_target"` puts the neighbour in row 0, `"target_to_source"` in row 1.

    Returns:
        `(2, E)` `edge_index`.

    Example:
        >>> knn_graph(torch.tensor([[0.0], [1.0], [5.0]]), k=1).tolist()
        [[1, 0, 1], [0, 1, 2]]
    """
    return _graph(x, batch, batch_size, check_count("k", k), None, loop, flow, cosine, backend, num_workers)


def radius(
    x: Tensor,
    y: Tensor,
    r: float,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    max_num_neighbors: int | None = 32,
    num_workers: int = 1,
    batch_size: int | None = None,
    *,
    backend: str = "builtin",
) -> Tensor:
    """For each point of `y`, find the points of `x` closer than `r`. Arguments not listed are those of `knn`.

    Args:
        r: The radius. A point at exactly `r` is outside, as in `torch_cluster`.
        max_num_neighbors: Keep only this many, the nearest. `None` lifts the cap.

    Returns:
        `(2, E)` pairs, laid out as in `knn`.
    """
    r, cap = check_radius(r, max_num_neighbors)
    return _pairs(x, y, batch_x, batch_y, batch_size, cap, r, False, backend, num_workers)


def radius_graph(
    x: Tensor,
    r: float,
    batch: Tensor | None = None,
    loop: bool = False,
    max_num_neighbors: int | None = 32,
    flow: str = "source_to_target",
    num_workers: int = 1,
    batch_size: int | None = None,
    *,
    backend: str = "builtin",
) -> Tensor:
    """Link each point to the nearest points closer than `r`. The arguments are those of `radius` and `knn_graph`.

    Returns:
        `(2, E)` `edge_index`.

    Example:
        >>> radius_graph(torch.tensor([[0.0], [1.0], [5.0]]), r=2.0).tolist()
        [[1, 0], [0, 1]]
    """
    r, cap = check_radius(r, max_num_neighbors)
    return _graph(x, batch, batch_size, cap, r, loop, flow, False, backend, num_workers)


def check_radius(r: float, max_num_neighbors: int | None) -> tuple[float, int]:
    """The radius and the cap, as numbers."""
    if not isinstance(r, Real) and not (isinstance(r, Tensor) and r.numel() == 1):
        raise TypeError(f"`r` must be a number, got {describe(r)}")
    if not float(r) >= 0:
        raise ValueError(f"`r` must be zero or more, got {r}")
    return float(r), MAX_INDEX if max_num_neighbors is None else check_count("max_num_neighbors", max_num_neighbors)


@on_values
def _pairs(
    x: Tensor, y: Tensor, batch_x: Tensor | None, batch_y: Tensor | None, batch_size: int | None, cap: int,
    r: float | None, cosine: bool, backend: str, workers: int,
) -> Tensor:  # fmt: skip
    x, clouds = read_points(x, batch_x, batch_size, ("x", "batch_x"))
    y, query_clouds = read_points(y, batch_y, batch_size, ("y", "batch_y"))
    check_device("y", y, x.device)
    if x.shape[1] != y.shape[1]:
        raise ValueError(f"`x` and `y` must have the same number of columns, got {x.shape[1]} and {y.shape[1]}")
    count = max(clouds.count, query_clouds.count)
    if count > 1 and (batch_x is None or batch_y is None):
        raise ValueError(f"there are {count} clouds, so both `batch_x` and `batch_y` are needed")
    clouds, query_clouds = clouds.with_count(count), query_clouds.with_count(count)
    return _search(x, clouds, y, query_clouds, cap, r, False, 0, cosine, backend, workers)


@on_values
def _graph(
    x: Tensor, batch: Tensor | None, batch_size: int | None, cap: int, r: float | None, loop: bool, flow: str,
    cosine: bool, backend: str, workers: int,
) -> Tensor:  # fmt: skip
    if flow not in ("source_to_target", "target_to_source"):
        raise ValueError(f"`flow` must be 'source_to_target' or 'target_to_source', got {flow!r}")
    x, clouds = read_points(x, batch, batch_size, ("x", "batch"))
    query_side = int(flow == "source_to_target")
    return _search(x, clouds, None, clouds, cap, r, bool(loop), query_side, cosine, backend, workers)


def _search(
    points: Tensor, clouds: Clouds, queries: Tensor | None, query_clouds: Clouds, cap: int, r: float | None, loop: bool,
    query_side: int, cosine: bool, backend: str, workers: int,
) -> Tensor:  # fmt: skip
    """Edges from each query to its nearest `cap` points within `r`. Without `queries`, the points ask."""
    cluster.check_backend(backend)
    device = points.device
    if not clouds.num_rows or not query_clouds.num_rows:
        return torch.empty(2, 0, dtype=torch.long, device=device)
    cap = min(cap, clouds.longest)
    if cosine:
        points, queries = _directions(points), None if queries is None else _directions(queries)
    if backend == "torch_cluster":
        edges = cluster.search(points, clouds, queries, query_clouds, cap, r, loop, workers)
        return edges.flip(0) if query_side else edges

    # Devices without kernels search on the CPU, which is exact and takes linear memory.
    searcher = (kernels.for_device(device) or kernels.cpu).neighbors

    def arranged(pos: Tensor, owners: Clouds) -> Layout:
        if not searcher.NEEDS_CURVE_ORDER:
            return owners.layout
        return Layout(owners.layout.ptr, sort_along_curve(pos[:, :3], owners, "hilbert"))

    layout = arranged(points, clouds)
    query_layout = layout if queries is None else arranged(queries, query_clouds)
    search = searcher.Search(points, layout, queries, query_layout, math.inf if r is None else r * r)
    if r is not None and cap > _COUNT_FIRST_ABOVE:
        capacity = search.count().clamp(max=cap - loop)
    else:
        capacity = (clouds.sizes - int(queries is None)).clamp(max=cap - loop).index_select(0, query_clouds.batch)
    check_edge_count(int(capacity.sum()) + loop * len(capacity), 20, device, "ask for fewer neighbours")
    return search.edges(capacity, loop, query_side).to(device)


def _directions(points: Tensor) -> Tensor:
    """Unit vectors, which distance ranks as angle does. Zero vectors get an axis of their own, square to the rest."""
    norms = points.norm(dim=1, keepdim=True)
    return torch.cat([points / norms.masked_fill(norms == 0, 1), norms == 0], dim=1)
