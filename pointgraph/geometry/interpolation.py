"""Carrying features from one set of points to another."""

import torch
from torch import Tensor

from pointgraph.geometry.neighbors import knn
from pointgraph.geometry.points import check_points, widest_float
from pointgraph.geometry.segments import reduce_segments, sorted_layout
from pointgraph.runtime.checks import check_device, check_float_tensor


def knn_interpolate(
    x: Tensor,
    pos_x: Tensor,
    pos_y: Tensor,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    k: int = 3,
    num_workers: int = 1,
) -> Tensor:
    """Average each target's `k` nearest features, weighted by inverse squared distance, as PyG's function does.

    Args:
        x: `(N, C)` features. Gradients reach them, and not the coordinates.
        pos_x: `(N, D)` where they are.
        pos_y: `(M, D)` where they are wanted.
        batch_x: `(N,)` cloud ids.
        batch_y: `(M,)` cloud ids.
        k: Neighbours for each target.
        num_workers: Ignored, as in PyG with a batch: the search follows `torch.get_num_threads()`.

    Returns:
        `(M, C)` features; zeros for a target whose cloud has no sources.

    Example:
        >>> knn_interpolate(torch.tensor([[0.0], [4.0]]), torch.tensor([[0.0], [2.0]]), torch.tensor([[1.0]])).tolist()
        [[2.0]]
    """
    pos_x, pos_y = check_points("pos_x", pos_x).detach(), check_points("pos_y", pos_y).detach()
    check_device("x", check_float_tensor("x", x), pos_x.device)
    if x.dim() != 2 or len(x) != len(pos_x):
        raise ValueError(f"`x` must have shape ({len(pos_x)}, C), a row for each of `pos_x`, got {tuple(x.shape)}")
    target, source = knn(pos_x, pos_y, k, batch_x, batch_y, num_workers=num_workers)
    count = pos_y.shape[0]
    layout = sorted_layout(target, count)
    wide = widest_float(x.device)
    squared = (pos_x[source].to(wide) - pos_y[target].to(wide)).square().sum(1, keepdim=True)
    weights = 1 / squared.clamp(min=torch.finfo(wide).tiny ** 0.5)
    weights = weights / reduce_segments(weights, target, count, "sum", layout)[target]
    return reduce_segments(x.index_select(0, source) * weights.to(x.dtype), target, count, "sum", layout)
