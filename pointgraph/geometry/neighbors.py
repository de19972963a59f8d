"""Exact neighbour search, with `torch_cluster`'s arguments and layout."""

from numbers import Real
from typing import NamedTuple

from torch import Tensor

from pointgraph.geometry import cluster
from pointgraph.geometry.points import read_points
from pointgraph.geometry.search import search
from pointgraph.inputs.clouds import Clouds, Layout
from pointgraph.runtime.checks import MAX_INDEX, check_count, check_device, describe


class Wanted(NamedTuple):
    """Each query's nearest `cap` points within `r`, and who looks for them."""

    cap: int
    r: float | None = None
    cosine: bool = False
    backend: str = "builtin"
    workers: int = 1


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
    wanted = Wanted(check_count("k", k), cosine=cosine, backend=backend, workers=num_workers)
    return _pairs(x, y, batch_x, batch_y, batch_size, wanted)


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
    wanted = Wanted(check_count("k", k), cosine=cosine, backend=backend, workers=num_workers)
    return search_graph(*read_points(x, batch, batch_size, ("x", "batch")), wanted, loop, flow)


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
    return _pairs(x, y, batch_x, batch_y, batch_size, Wanted(cap, r, backend=backend, workers=num_workers))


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
    wanted = Wanted(cap, r, backend=backend, workers=num_workers)
    return search_graph(*read_points(x, batch, batch_size, ("x", "batch")), wanted, loop, flow)


def check_radius(r: float, max_num_neighbors: int | None) -> tuple[float, int]:
    """The radius and the cap, as numbers."""
    if not isinstance(r, Real) and not (isinstance(r, Tensor) and r.numel() == 1):
        raise TypeError(f"`r` must be a number, got {describe(r)}")
    if not float(r) >= 0:
        raise ValueError(f"`r` must be zero or more, got {r}")
    return float(r), MAX_INDEX if max_num_neighbors is None else check_count("max_num_neighbors", max_num_neighbors)


def read_pair(
    x: Tensor, y: Tensor, batch_x: Tensor | None, batch_y: Tensor | None, batch_size: int | None
) -> tuple[Tensor, Clouds, Tensor, Clouds]:
    """`read_points` of the points and of the queries, which must fit each other."""
    x, clouds = read_points(x, batch_x, batch_size, ("x", "batch_x"))
    y, query_clouds = read_points(y, batch_y, batch_size, ("y", "batch_y"))
    check_device("y", y, x.device)
    if x.shape[1] != y.shape[1]:
        raise ValueError(f"`x` and `y` must have the same number of columns, got {x.shape[1]} and {y.shape[1]}")
    if (batch_x is None or batch_y is None) and (count := max(clouds.count, query_clouds.count)) > 1:
        raise ValueError(f"there are {count} clouds, so both `batch_x` and `batch_y` are needed")
    return x, clouds, y, query_clouds


def _pairs(
    x: Tensor, y: Tensor, batch_x: Tensor | None, batch_y: Tensor | None, batch_size: int | None, wanted: Wanted
) -> Tensor:
    x, clouds, y, query_clouds = read_pair(x, y, batch_x, batch_y, batch_size)
    return search_edges(x, clouds.layout, y, query_clouds.layout, wanted, loop=False, query_side=0, name="x")


def search_graph(
    points: Tensor, clouds: Clouds, wanted: Wanted, loop: bool, flow: str = "source_to_target", name: str = "x"
) -> Tensor:
    """The `edge_index` from each point's neighbours, for what `read_points` returns."""
    if flow not in ("source_to_target", "target_to_source"):
        raise ValueError(f"`flow` must be 'source_to_target' or 'target_to_source', got {flow!r}")
    layout = clouds.layout
    return search_edges(points, layout, None, layout, wanted, bool(loop), int(flow == "source_to_target"), name)


def search_edges(
    points: Tensor,
    layout: Layout,
    queries: Tensor | None,
    query_layout: Layout,
    wanted: Wanted,
    loop: bool,
    query_side: int,
    name: str,
) -> Tensor:
    cap, r, cosine, backend, workers = wanted
    options = min(cap, MAX_INDEX), r, bool(cosine), cluster.check_backend(backend), workers
    operands = points, *layout, queries, *query_layout, *options, loop, query_side, name
    return search(*operands)[0]
