"""Planes through the ground near a point."""

from typing import NamedTuple

import torch
from torch import Tensor

from pointgraph.geometry import knn, knn_graph
from pointgraph.terrain.cells import group_cells

NEIGHBOURS = 8
_THINNINGS = 4, 16  # In cells.


class Neighbours(NamedTuple):
    """The `k` neighbours of each of `n` points: their `(k, n)` rows, and the offsets to them."""

    rows: Tensor
    x: Tensor
    y: Tensor
    z: Tensor

    def of(self, points: Tensor) -> "Neighbours":
        """Those of some of the points."""
        return Neighbours(*(values.index_select(1, points) for values in self))

    def runs(self) -> Tensor:
        """`(k, n)` the distances seen from above."""
        return self.x.hypot(self.y)

    def rises(self, slopes: Tensor) -> Tensor:
        """`(k, n)` how far planes of `(2, n)` or `(2, k, n)` slopes rise on the way to each neighbour."""
        return slopes[0] * self.x + slopes[1] * self.y

    def fit_slopes(self, weights: Tensor) -> Tensor:
        """`(2, n)` the slopes of the planes through the points that fit their neighbours best."""
        weighted_x, weighted_y = weights * self.x, weights * self.y
        xx, xy, xz = ((weighted_x * values).sum(0) for values in (self.x, self.y, self.z))
        yy, yz = ((weighted_y * values).sum(0) for values in (self.y, self.z))
        damping = 1e-3 * (xx + yy) + 1e-12  # Neighbours on a line leave the plane level across it.
        return torch.stack(_solve(xx + damping, yy + damping, xy, xz, yz))


def neighbours(points: Tensor, centres: Tensor, rows: Tensor, dtype: torch.dtype = torch.float32) -> Neighbours:
    """From `(n, 3)` centres to `(n, k)` rows of `points`."""
    rows = rows.T.contiguous()
    columns = zip(points.T.contiguous(), centres.T.contiguous(), strict=True)
    return Neighbours(rows, *(column.take(rows).sub_(centre).to(dtype) for column, centre in columns))


def link(points: Tensor, dtype: torch.dtype = torch.float32) -> Neighbours:
    """Each point's nearest others, seen from above."""
    rows = knn_graph(points[:, :2], NEIGHBOURS)[0].view(len(points), min(NEIGHBOURS, len(points) - 1))
    return neighbours(points, points, rows, dtype)


def nearest_rows(points: Tensor, centres: Tensor, count: int = NEIGHBOURS) -> Tensor:
    """`(n, k)` the rows of `points` that are nearest to each of `centres`, seen from above, with the nearest first."""
    return knn(points[:, :2], centres[:, :2], count)[1].view(len(centres), min(count, len(points)))


def _solve(xx: Tensor, yy: Tensor, xy: Tensor, xz: Tensor, yz: Tensor) -> tuple[Tensor, Tensor]:
    """Least-squares slopes from second moments."""
    return (xz * yy - yz * xy) / (xx * yy - xy**2), (yz * xx - xz * xy) / (xx * yy - xy**2)


def fit_planes(ground: Tensor, points: Tensor) -> Tensor:
    """`(V, 3)` the height of each point over the plane through the ground nearest to it, and that plane's slopes."""
    return _planes_through(neighbours(ground, points, nearest_rows(ground, points), points.dtype))


def _planes_through(around: Neighbours) -> Tensor:
    _, x, y, z = around
    squared = x * x + y * y
    weights = 1 / (squared + 0.2 * squared.mean(0) + 1e-12)
    weights = weights / weights.sum(0)
    mean_x, mean_y, mean_z = ((weights * values).sum(0) for values in (x, y, z))
    x, y, z = x - mean_x, y - mean_y, z - mean_z
    xx, yy, xy, xz, yz = ((weights * a * b).sum(0) for a, b in [(x, x), (y, y), (x, y), (x, z), (y, z)])
    damping = 0.01 * squared.mean(0) + 1e-12  # Ground that is far away, or on a line, gives a flatter plane.
    slope_x, slope_y = _solve(xx + damping, yy + damping, xy, xz, yz)
    return torch.stack([slope_x * mean_x + slope_y * mean_y - mean_z, slope_x, slope_y], dim=1)


def planes_across_gaps(ground: Tensor, points: Tensor) -> Tensor:
    """`fit_planes`, in cells. Where all of the nearest ground lies on one far side, thinner ground spans the gap."""
    around = neighbours(ground, points, nearest_rows(ground, points))
    planes, runs = _planes_through(around).to(points.dtype), around.runs()
    is_one_sided = around.x.mean(0).hypot(around.y.mean(0)) > 0.8 * runs.mean(0)
    for spacing in _THINNINGS:
        far = (is_one_sided & (runs[0] > spacing / 2)).nonzero()[:, 0]
        if len(far):
            ground = ground[group_cells(ground[:, :2] / spacing)[1]]
            planes[far] = fit_planes(ground, points[far])
    return planes


def ground_slopes(around: Neighbours, is_ground: Tensor) -> Tensor:
    """`(n, 2)` the slopes of the ground at points on it. Weights fall with distance in space, so a step tilts none."""
    squared_runs = around.x.square() + around.y.square()
    usual = squared_runs.mean(0)
    weights = (usual / (squared_runs + around.z.square() + 0.25 * usual)).square()
    return around.fit_slopes(weights * is_ground.take(around.rows)).T
