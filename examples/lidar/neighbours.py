"""What a point's nearest neighbours tell: detail of centimetres, which voxels would average away."""

from collections.abc import Callable

import torch
from torch import Tensor

from pointgraph import knn_graph

_CHUNK = 8192  # The neighbours of this many points stay in the cache.


def roughness(pos: Tensor) -> Tensor:
    """`(N, 5)` relief among the points nearest from above.

    The columns are the height above the lowest, the depth below the highest and, against their best plane, the point's
    own height, the lowest height and the spread.
    """
    return _measure(_roughness, pos, knn_graph(pos[:, :2], 12, loop=True))


def flatness(pos: Tensor) -> Tensor:
    """`(N, 3)` how thin, how level and how close the points nearest in space are: it tells glass roofs from leaves.

    All fade to zero in a sparse scan, where they would show the scanner's pattern.
    """
    return _measure(_flatness, pos, knn_graph(pos, 10, loop=True))


def _measure(function: Callable[[Tensor, Tensor, Tensor], Tensor], pos: Tensor, edge_index: Tensor) -> Tensor:
    """Apply `function` to the `(k, n)` x, y and z of the neighbours, around their mean."""
    axes, results = pos.T.contiguous(), []
    for rows in edge_index[0].view(len(pos), -1).split(_CHUNK):
        around = (axis.index_select(0, rows.T.flatten()).view(-1, len(rows)) for axis in axes)
        results.append(function(*((values - values.mean(0)).float() for values in around)))
    return torch.cat(results)


def _roughness(x: Tensor, y: Tensor, z: Tensor) -> Tensor:
    xx, yy, xy, xz, yz = ((a * b).sum(0) for a, b in [(x, x), (y, y), (x, y), (x, z), (y, z)])
    xx, yy = 1.01 * xx + 1e-4, 1.01 * yy + 1e-4  # Points on a line still get a plane.
    residual = z - (x * (xz * yy - yz * xy) + y * (yz * xx - xz * xy)) / (xx * yy - xy**2)
    return torch.stack([z[0] - z.amin(0), z.amax(0) - z[0], residual[0], residual.amin(0), residual.abs().mean(0)], 1)


def _flatness(x: Tensor, y: Tensor, z: Tensor) -> Tensor:
    xx, yy, zz = ((a * a).mean(0) * 1.0001 + 1e-5 for a in (x, y, z))
    xy, xz, yz = ((a * b).mean(0) for a, b in [(x, y), (x, z), (y, z)])
    # Ratios of the covariance's invariants stand in for its least eigenvalue and that one's direction.
    level = xx * yy - xy**2
    minors = level + xx * zz - xz**2 + yy * zz - yz**2
    determinant = (zz * level + 2 * xy * xz * yz - xx * yz**2 - yy * xz**2).clamp(min=0)
    thinness = 2 - ((determinant / minors).sqrt() / 0.015).asinh()
    closeness = (-(xx + yy + zz) / 0.5**2).exp()
    return torch.stack([thinness, 2 * level / minors - 1, torch.ones_like(level)], dim=1) * closeness[:, None]
