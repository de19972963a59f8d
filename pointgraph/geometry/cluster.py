"""`backend="torch_cluster"`: that library does the search, on the sorted clouds that it requires."""

from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

from pointgraph.clouds import Clouds


def check_backend(backend: str) -> str:
    """Return `backend`, which must name a search library."""
    if backend not in ("builtin", "torch_cluster"):
        raise ValueError(f"`backend` must be 'builtin' or 'torch_cluster', got {backend!r}")
    return backend


def _library() -> ModuleType:
    try:
        return import_module("torch_cluster")
    except ImportError as error:
        raise ImportError(
            "backend='torch_cluster' needs that package: run `pip install --no-build-isolation torch_cluster`, "
            "which takes a C++ compiler, or use backend='builtin'"
        ) from error


def _sorted(values: Tensor, clouds: Clouds) -> Tensor:
    return values if clouds.layout.order is None else values[clouds.layout.order]


def _callers_rows(places: Tensor, clouds: Clouds) -> Tensor:
    return places if clouds.layout.order is None else clouds.layout.order[places]


def search(
    points: Tensor, clouds: Clouds, queries: Tensor | None, query_clouds: Clouds, cap: int, r: float | None, loop: bool,
    workers: int,
) -> Tensor:  # fmt: skip
    """`(2, E)` pairs, the query in row 0."""
    library = _library()
    x, batch = _sorted(points, clouds), _sorted(clouds.batch, clouds)
    common = {"num_workers": workers, "batch_size": clouds.count}
    if queries is not None:
        y, batch_y = _sorted(queries, query_clouds), _sorted(query_clouds.batch, query_clouds)
        if r is None:
            edges = library.knn(x, y, cap, batch, batch_y, **common)
        else:
            edges = library.radius(x, y, r, batch, batch_y, cap, **common)
    elif r is None:
        edges = library.knn_graph(x, cap, batch, loop, "target_to_source", **common)
    else:
        edges = library.radius_graph(x, r, batch, loop, cap, "target_to_source", **common)
    return torch.stack([_callers_rows(edges[0], query_clouds), _callers_rows(edges[1], clouds)])


def farthest_points(points: Tensor, clouds: Clouds, counts: Tensor, random_start: bool) -> Tensor:
    """`counts[b]` rows of each cloud `b`."""
    used = counts > 0  # The library crashes on a cloud that gives no sample.
    rows = _sorted(torch.arange(len(points), device=points.device), clouds)
    rows = rows[used[clouds.batch[rows]]]
    sizes = clouds.sizes[used]
    ratio = (counts[used].to(points.dtype) - 0.5) / sizes  # It rounds up.
    ptr = torch.cat([sizes.new_zeros(1), sizes.cumsum(0)])
    return rows[_library().fps(points[rows], ratio=ratio, random_start=random_start, ptr=ptr)]
