"""PyG's own point-cloud functions, without `pyg-lib`.

They call `torch.ops.pyg.*` behind flags in `torch_geometric.typing`. The functions here stand for those operators.
"""

import math
from collections.abc import Callable

import torch
import torch_geometric.typing
from torch import Tensor

from pointgraph import geometry
from pointgraph.geometry.points import check_points
from pointgraph.runtime.operators import unknown_size


def patch_pyg() -> None:
    """Make PyG's own point-cloud functions run on this library's geometry, where they would need `pyg-lib`.

    That covers `knn`, `knn_graph`, `radius`, `radius_graph`, `fps`, `nearest`, `knn_interpolate` and `voxel_grid`, and
    the layers and transforms built on them, even if they were imported earlier. `batch` must be sorted, as PyG demands.
    A radius search that hits its cap keeps the nearest points.

    It lasts for this process and its forks, can be called again, and leaves whatever a real `pyg-lib` provides alone.
    """
    for flag, (name, function, fake) in _OPERATORS.items():
        if not getattr(torch_geometric.typing, flag):
            torch.library.custom_op(f"pyg::{name}", function, mutates_args=()).register_fake(fake)
            setattr(torch_geometric.typing, flag, True)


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
        return geometry.knn_graph(x, k, batch_x, loop=True, flow="target_to_source", cosine=cosine)
    return geometry.knn(x, y, k, batch_x, batch_y, cosine)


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
    if _same(x, y) and _same(ptr_x, ptr_y):
        return geometry.radius_graph(x, r, batch_x, not ignore_same_index, max_num_neighbors, "target_to_source")
    if not ignore_same_index:
        return geometry.radius(x, y, r, batch_x, batch_y, max_num_neighbors)
    pairs = geometry.radius(x, y, r, batch_x, batch_y, max_num_neighbors + 1)
    pairs = pairs[:, pairs[0] != pairs[1]].contiguous()
    ranks = torch.arange(pairs.shape[1], device=x.device) - torch.searchsorted(pairs[0], pairs[0])
    return pairs[:, ranks < max_num_neighbors].contiguous()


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
