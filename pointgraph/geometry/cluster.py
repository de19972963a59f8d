"""`backend="torch_cluster"`: that library does the search, on the sorted clouds that it requires."""

from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

from pointgraph.inputs.clouds import Clouds
from pointgraph.kernels.operands import Search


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


def search(request: Search, r: float | None, workers: int) -> Tensor:
    """The edges."""
    library, points, queries, loop = _library(), request.points, request.queries, request.loop
    cap, clouds = (
        min(request.cap, request.read(request.layout.ptr.diff().max())),
        Clouds.from_layout(request.layout, len(points)),
    )
    query_clouds = clouds if queries is None else Clouds.from_layout(request.query_layout, len(queries))
    x, batch = clouds.layout.sort(points), clouds.layout.sort(clouds.batch)
    common = {"num_workers": workers, "batch_size": clouds.count}
    if queries is not None:
        y, batch_y = query_clouds.layout.sort(queries), query_clouds.layout.sort(query_clouds.batch)
        if r is None:
            edges = library.knn(x, y, cap, batch, batch_y, **common)
        else:
            edges = library.radius(x, y, r, batch, batch_y, cap, **common)
    elif r is None:
        edges = library.knn_graph(x, cap, batch, loop, "target_to_source", **common)
    else:
        edges = library.radius_graph(x, r, batch, loop, cap, "target_to_source", **common)
    sides = query_clouds.layout.rows_at(edges[0]), clouds.layout.rows_at(edges[1])
    return torch.stack([sides[request.query_side], sides[1 - request.query_side]])


def farthest_points(points: Tensor, clouds: Clouds, counts: Tensor, random_start: bool) -> Tensor:
    """`counts[b]` rows of each cloud `b`."""
    used = counts > 0  # The library crashes on a cloud that gives no sample.
    rows = clouds.layout.rows_at(torch.arange(len(points), device=points.device))
    rows = rows[used[clouds.batch[rows]]]
    sizes = clouds.sizes[used]
    ratio = (counts[used].to(points.dtype) - 0.5) / sizes  # It rounds up.
    ptr = torch.cat([sizes.new_zeros(1), sizes.cumsum(0)])
    return rows[_library().fps(points[rows], ratio=ratio, random_start=random_start, ptr=ptr)]
