"""Estimating the bare ground under a scan, without labels."""

import torch
from torch import Tensor

from pointgraph.geometry import knn
from pointgraph.runtime.checks import check_length, describe
from pointgraph.terrain.cells import heights_above_openings, lowest_points, scan_points
from pointgraph.terrain.surfaces import Surfaces, link
from pointgraph.tiling import map_squares

SQUARE_CELLS = 512
"""Side of the squares in which rasters are made, so that their size does not depend on a scan's extent."""
_SLOPE = 0.15
_NEIGHBOURS = 8


def growing_windows(widest: float) -> list[int]:
    """Odd numbers of cells, each about half as large again as the last, up to one of at least `widest`."""
    windows = [3]
    while windows[-1] < widest:
        windows.append(2 * round(0.75 * windows[-1]) + 1)
    return windows


def survives_openings(heights: Tensor, cell_size: float, windows: list[int]) -> Tensor:
    """`(V,)` true where no opening takes more off the one before it than it would off a gentle hill."""
    drops = heights.diff(dim=1, prepend=heights.new_zeros(len(heights), 1))
    return (drops <= _SLOPE * cell_size * heights.new_tensor(windows) / 2 + 0.1 * cell_size).all(1)


def walk(lowest: Tensor, cell_size: float) -> tuple[Surfaces, Surfaces]:
    """The surfaces that a careful and a bold walker can cross."""
    links, count = link(lowest), len(lowest)
    return Surfaces(links, count, 0.15 * cell_size, _SLOPE), Surfaces(links, count, 0.3 * cell_size, 0.5)


def find_ground(survives: Tensor, careful: Surfaces, bold: Surfaces) -> Tensor:
    """`(V,)`. Walks win back the ridges and rims that openings cut, and drop the roofs that they leave on a slope."""
    is_roof = (bold.prominence() > 0.7) & (bold.mean(survives) < 0.5)
    is_ground = (survives | (careful.mean(survives) > 0.5)) & ~is_roof
    return is_ground if is_ground.any() else survives


def fit_planes(ground: Tensor, points: Tensor) -> Tensor:
    """`(V, 3)` the height of each point over the plane through the ground nearest to it, and that plane's slopes."""
    nearest = knn(ground[:, :2], points[:, :2], _NEIGHBOURS)[1]
    offsets = ground.index_select(0, nearest).view(len(points), -1, 3) - points[:, None]
    x, y, z = offsets.permute(2, 1, 0).contiguous()
    squared = x * x + y * y
    weights = 1 / (squared + 0.2 * squared.mean(0) + 1e-12)
    weights = weights / weights.sum(0)
    mean_x, mean_y, mean_z = ((weights * values).sum(0) for values in (x, y, z))
    x, y, z = x - mean_x, y - mean_y, z - mean_z
    xx, yy, xy, xz, yz = ((weights * a * b).sum(0) for a, b in [(x, x), (y, y), (x, y), (x, z), (y, z)])
    damping = 0.01 * squared.mean(0) + 1e-12  # Ground that is far away, or on a line, gives a flatter plane.
    xx, yy = xx + damping, yy + damping
    slope_x, slope_y = (xz * yy - yz * xy) / (xx * yy - xy**2), (yz * xx - xz * xy) / (xx * yy - xy**2)
    return torch.stack([slope_x * mean_x + slope_y * mean_y - mean_z, slope_x, slope_y], dim=1)


def heights_over_planes(planes: Tensor, offsets: Tensor) -> Tensor:
    """`(N,)` for points at `(N, 3)` offsets from those that `fit_planes` was given."""
    return planes[:, 0] + offsets[:, 2] - planes[:, 1] * offsets[:, 0] - planes[:, 2] * offsets[:, 1]


def height_above_ground(
    pos: Tensor, cell_size: float = 1.0, max_object_size: float = 40.0, *, is_ground: Tensor | None = None
) -> Tensor:
    """Each point's height over the bare ground. Remove low noise first, or it is taken for the ground.

    The ground is the lowest point of each cell, less what ever wider morphological openings remove, plus what is
    joined to the rest without a step. Planes through the nearest such points fill the gaps.

    Args:
        pos: `(N, 3)` coordinates.
        cell_size: Side of a cell. Steps of under a quarter of it count as ground.
        max_object_size: Width of the widest building.
        is_ground: `(N,)` true for the ground's points, where they are known. Nothing is then estimated.

    Returns:
        `(N,)` float32 heights.

    Example:
        >>> pos = torch.cartesian_prod(torch.arange(9), torch.arange(9), torch.tensor([300]))
        >>> pos[40, 2] += 5
        >>> height_above_ground(pos)[39:42].tolist()
        [0.0, 5.0, 0.0]
    """
    points, cell_size = scan_points(pos), check_length("cell_size", cell_size)
    windows = growing_windows(check_length("max_object_size", max_object_size) / cell_size)
    if not len(points):
        return torch.empty(0, device=pos.device)
    of_point, lowest = lowest_points(points, cell_size)

    def estimate(rows: Tensor) -> Tensor:
        part = lowest[rows]
        survives = survives_openings(heights_above_openings(part, cell_size, windows), cell_size, windows)
        return fit_planes(part[find_ground(survives, *walk(part, cell_size))], part)

    if is_ground is None:
        overlap = windows[-1] * cell_size
        planes = map_squares(estimate, lowest[:, :2], max(SQUARE_CELLS * cell_size, overlap), overlap)
    else:
        ground = lowest_points(points[_check_mask(is_ground, len(points))], cell_size).lowest
        planes = fit_planes(ground, lowest)
    return heights_over_planes(planes[of_point], points - lowest[of_point]).float().to(pos.device)


def _check_mask(is_ground: Tensor, count: int) -> Tensor:
    if not isinstance(is_ground, Tensor) or is_ground.dtype != torch.bool or is_ground.shape != (count,):
        raise ValueError(f"`is_ground` must be a bool tensor of shape ({count},), got {describe(is_ground)}")
    if not is_ground.any():
        raise ValueError("`is_ground` marks no point; leave it out to estimate the ground")
    return is_ground.cpu()
