"""PyG's own point-cloud functions, without `pyg-lib`.

They call `torch.ops.pyg.*` behind flags in `torch_geometric.typing`. The functions here stand for those operators.
"""

import math
from collections.abc import Callable
from importlib import import_module

import torch
import torch_geometric.typing
from torch import Tensor

from pointgraph import geometry
from pointgraph.geometry.ball_query import ball_query
from pointgraph.geometry.neighbors import check_radius
from pointgraph.geometry.points import as_points, check_points
from pointgraph.inputs.clouds import Clouds
from pointgraph.runtime.operators import unknown_size

_BATCH_READERS = {
    "WITH_KNN": ("pool", "conv.edge_conv", "conv.gravnet_conv", "conv.x_conv"),
    "WITH_RADIUS": ("pool",),
    "WITH_FPS": ("pool",),
    "WITH_NEAREST": ("pool",),
}
"""By PyG's flag: the modules of `torch_geometric.nn` that turn `batch` into bounds for its operator."""


def patch_pyg() -> None:
    """Make PyG's own point-cloud functions run on this library's geometry, where they would need `pyg-lib`.

    That covers `knn`, `knn_graph`, `radius`, `radius_graph`, `fps`, `nearest`, `knn_interpolate` and `voxel_grid`, and
    the layers and transforms built on them, even if they were imported earlier. PyG needs a sorted `batch`, and
    any other is refused. As in `pyg-lib`'s CUDA kernel, a radius search that hits its cap keeps the lowest rows.

    It lasts for this process and its forks, can be called again, and leaves whatever a real `pyg-lib` provides alone.
    """
    for flag, (name, function, fake) in _OPERATORS.items():
        if not getattr(torch_geometric.typing, flag):
            torch.library.custom_op(f"pyg::{name}", function, mutates_args=()).register_fake(fake)
            setattr(torch_geometric.typing, flag, True)
            for module in _BATCH_READERS.get(flag, ()):
                vars(import_module(f"torch_geometric.nn.{module}"))["index2ptr"] = _index2ptr


def _index2ptr(index: Tensor, size: int | None = None) -> Tensor:
    """For PyG's function, which takes any `batch` for sorted. The operators see only its result, so it must check."""
    return torch.ops.pointgraph_pyg.batch_to_ptr(index, size)


@torch.library.custom_op("pointgraph_pyg::batch_to_ptr", mutates_args=())
def _batch_to_ptr(batch: Tensor, batch_size: int | None) -> Tensor:
    """An operator, so that PyG's layers still compile and script."""
    ptr, order = Clouds(batch, batch.numel(), batch.device, batch_size).layout
    if order is not None:
        row = int((batch.diff() < 0).nonzero()[0]) + 1
        raise ValueError(
            f"PyG needs a sorted `batch`, but it falls at row {row}; sort the points by `batch`, "
            "or call pointgraph's own functions, which take any order"
        )
    return ptr


@_batch_to_ptr.register_fake
def _fake_ptr(batch: Tensor, batch_size: int | None) -> Tensor:
    return batch.new_empty(unknown_size(minimum=1) if batch_size is None else batch_size + 1, dtype=torch.long)


def _knn(
    x: Tensor,
    y: Tensor,
    ptr_x: Tensor | None = None,
    ptr_y: Tensor | None = None,
    k: int = 1,
    cosine: bool = False,
    num_workers: int = 1,
) -> Tensor:
    batch_x, batch_y = _cloud_ids(ptr_x, x), _cloud_ids(ptr_y, y)
    if _same(x, y) and _same(ptr_x, ptr_y):  # PyG's `knn_graph` counts on each point finding itself, twins or not.
        pairs = geometry.knn_graph(x, k, batch_x, loop=True, flow="target_to_source", cosine=cosine)
        _move_loops_behind_twins(pairs, as_points("x", x), min(k, len(x)))
        return pairs
    return geometry.knn(x, y, k, batch_x, batch_y, cosine)


def _move_loops_behind_twins(pairs: Tensor, x: Tensor, k: int) -> None:
    """`pyg-lib` lists identical points by row, not the query first, and `XConv` reads its neighbours in order."""
    queries, neighbors = pairs
    rows = torch.arange(len(x), device=x.device)
    places = rows * k if len(queries) == len(x) * k else torch.searchsorted(queries, rows)
    while len(rows):
        behind = (places + 1).clamp_(max=len(queries) - 1)
        others = neighbors.index_select(0, behind)
        alike = (x[:, 0].index_select(0, others) == x[:, 0].index_select(0, rows)).nonzero()[:, 0]  # Rules out most.
        rows, others, behind = rows[alike], others[alike], behind[alike]
        moves = (others < rows) & (queries[behind] == rows) & (x[others] == x[rows]).all(1)
        rows, places = rows[moves], behind[moves]
        neighbors[places - 1], neighbors[places] = others[moves], rows


def _radius(
    x: Tensor,
    y: Tensor,
    ptr_x: Tensor | None = None,
    ptr_y: Tensor | None = None,
    r: float = 1.0,
    max_num_neighbors: int = 32,
    num_workers: int = 1,
    ignore_same_index: bool = False,
) -> Tensor:
    batch_x, batch_y = _cloud_ids(ptr_x, x), _cloud_ids(ptr_y, y)
    r, cap = check_radius(r, max_num_neighbors)
    return ball_query(x, y, r, batch_x, batch_y, cap, skips_same_row=ignore_same_index)


def _fps(src: Tensor, ptr: Tensor, ratio: float = 0.5, random_start: bool = True) -> Tensor:
    return geometry.fps(src, _cloud_ids(ptr, src), ratio, random_start)


def _nearest(x: Tensor, y: Tensor, ptr_x: Tensor | None = None, ptr_y: Tensor | None = None) -> Tensor:
    rows = geometry.knn(y, x, 1, _cloud_ids(ptr_y, y), _cloud_ids(ptr_x, x))[1]
    if len(rows) != len(x):
        raise ValueError(f"{len(x) - len(rows)} points of `x` are in a cloud that has no point in `y`")
    return rows.clone()


def _grid_cluster(pos: Tensor, size: Tensor, start: Tensor | None = None, end: Tensor | None = None) -> Tensor:
    """Each point's voxel among all from `start` to `end`, occupied or not. The first axis varies fastest."""
    check_points("pos", pos)
    if not (size > 0).all():
        raise ValueError(f"`size` must be positive, got {size.min().item()}")
    if not len(pos):
        return pos.new_empty(0, dtype=torch.long)
    start, end = pos.amin(0) if start is None else start, pos.amax(0) if end is None else end
    extents = [steps + 1 for steps in (end - start).div(size, rounding_mode="trunc").tolist()]
    if not math.prod(extents) < 2**62:
        raise ValueError("`size` cuts the clouds into over 2**62 voxels; use larger ones or drop outliers")
    strides = [math.prod(map(int, extents[:axis])) for axis in range(len(extents))]
    cells = (pos - start).div(size, rounding_mode="trunc").long()
    return (cells * cells.new_tensor(strides)).sum(1)


def _cloud_ids(ptr: Tensor | None, points: Tensor) -> Tensor | None:
    if ptr is None:
        return None
    sizes = ptr.diff()
    if (sizes < 0).any() | (ptr[0] != 0) | (ptr[-1] != len(points)):
        raise ValueError(f"PyG needs a sorted `batch`, with one cloud id for each of the {len(points)} points")
    return torch.repeat_interleave(sizes, output_size=len(points))


def _same(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None or first is second:
        return first is second
    return first.device == second.device and first.equal(second)


def _fake_pairs(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(2, unknown_size(), dtype=torch.long)


def _fake_rows(src: Tensor, *_: object) -> Tensor:
    return src.new_empty(unknown_size(), dtype=torch.long)


def _fake_labels(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape[0], dtype=torch.long)


_OPERATORS: dict[str, tuple[str, Callable[..., Tensor], Callable[..., Tensor]]] = {
    "WITH_KNN": ("knn", _knn, _fake_pairs),
    "WITH_RADIUS": ("radius", _radius, _fake_pairs),
    "WITH_FPS": ("fps", _fps, _fake_rows),
    "WITH_NEAREST": ("nearest", _nearest, _fake_labels),
    "WITH_GRID_CLUSTER": ("grid_cluster", _grid_cluster, _fake_labels),
}
"""By PyG's flag: the operator's name, its function and its fake."""
